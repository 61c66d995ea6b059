// The CPU kernels on any array that speaks DLPack or the buffer protocol, with no copy.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "core/node.h"
#include "cpu/nms.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nmsfuse::python {
namespace {

using Array = nb::ndarray<nb::ro, nb::device::cpu>;
using Groups = nb::ndarray<const int64_t, nb::ndim<1>, nb::device::cpu>;

const cpu::Simd& simd_named(const std::optional<std::string>& name) {
  if (!name) return cpu::best_simd();
  for (const auto* next = cpu::available_simd(); *next; ++next) {
    if (*name == (*next)->name) return **next;
  }
  refuse("this processor does not run ", *name);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto* next = cpu::available_simd(); *next; ++next) names.push_back((*next)->name);
  return names;
}

template <class T>
nb::ndarray<nb::numpy, T> owning(std::vector<T> values, std::initializer_list<size_t> shape) {
  auto held = std::make_unique<std::vector<T>>(std::move(values));
  const nb::capsule owner(held.get(),
                          [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return {held.release()->data(), shape, owner};
}

Tensor tensor_of(const Array& array) {
  constexpr nb::dlpack::dtype kHalf{static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};
  const auto type = array.dtype() == nb::dtype<float>()     ? ElementType::kFloat32
                    : array.dtype() == kHalf                ? ElementType::kFloat16
                    : array.dtype() == nb::dtype<int32_t>() ? ElementType::kInt32
                                                            : ElementType::kOther;
  return {array.data(), type, int64_t(array.ndim()), array.shape_ptr(), array.stride_ptr()};
}

nb::tuple run(const Node& node, const std::vector<Array>& inputs,
              const std::optional<std::string>& instruction_set) {
  std::vector<Tensor> tensors;
  for (const Array& input : inputs) tensors.push_back(tensor_of(input));
  Job job = node.bind(tensors);
  const size_t batch = job.batch, rows = job.recipe.max_det, width = job.recipe.box_width();
  std::vector<int32_t> count(batch), classes(batch * rows), indices(batch * rows);
  std::vector<float> boxes(batch * rows * width), scores(batch * rows);
  job.outputs = {count.data(), boxes.data(), scores.data(), classes.data(), indices.data()};
  {
    const nb::gil_scoped_release unlocked;
    const cpu::Simd& simd = simd_named(instruction_set);
    cpu::check(job);
    for (int image = 0; image < job.batch; ++image) cpu::run(job, image, simd);
  }
  return nb::make_tuple(
      owning(std::move(count), {batch, 1}), owning(std::move(boxes), {batch, rows, width}),
      owning(std::move(scores), {batch, rows}), owning(std::move(classes), {batch, rows}),
      owning(std::move(indices), {batch, rows}));
}

Matrix matrix_of(const Array& array) {
  const bool is_double = array.dtype() == nb::dtype<double>();
  if (!is_double && array.dtype() != nb::dtype<float>()) refuse("expected float32 or float64");
  return {array.data(), array.stride(0), array.ndim() == 2 ? array.stride(1) : 1, is_double};
}

// The caller explains a refusal, so that the usual call pays for no check in Python.
auto keep(const Array& boxes, const Array& scores, const std::optional<Groups>& groups, double iou,
          size_t width) {
  if (boxes.ndim() != 2 || scores.ndim() != 1 || boxes.shape(1) != width ||
      (width != 4 && width != 5) || scores.shape(0) != boxes.shape(0) ||
      scores.shape(0) > kMaxScores || (groups && groups->shape(0) != scores.shape(0)) ||
      !(iou >= 0 && iou <= 1)) {
    refuse("the boxes, scores, groups and threshold do not fit together");
  }
  BoxList list;
  list.geometry = width == 4 ? Geometry::kBox : Geometry::kRotated;
  list.iou = iou;
  list.size = static_cast<int>(scores.shape(0));
  list.boxes = matrix_of(boxes);
  list.scores = matrix_of(scores);
  if (groups) list.groups = groups->data(), list.group_stride = groups->stride(0);
  std::vector<int64_t> kept;
  {
    const nb::gil_scoped_release unlocked;
    kept = cpu::keep(list);
  }
  const size_t count = kept.size();
  return owning(std::move(kept), {count});
}

}  // namespace
}  // namespace nmsfuse::python

NB_MODULE(_native, module) {
  using namespace nmsfuse;
  nb::class_<Node>(module, "Node")
      .def(nb::init<const Attributes&>(), "attributes"_a)
      .def("run", python::run, "inputs"_a, "instruction_set"_a = nb::none());
  module.def("keep", python::keep, "boxes"_a, "scores"_a, "groups"_a.noconvert().none(), "iou"_a,
             "width"_a);
  module.def("instruction_sets", python::instruction_sets);
}
