// The CPU kernels on any array that speaks DLPack or the buffer protocol, with no copy.
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <numpy/arrayobject.h>

#include <algorithm>

#include "core/node.h"
#include "cpu/list/nms.h"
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

// Through NumPy's own API, which takes a fraction of the time that wrapping our memory would.
template <class T, class... Sizes>
nb::object new_array(int type, T*& data, Sizes... sizes) {
  const npy_intp shape[] = {static_cast<npy_intp>(sizes)...};
  PyObject* array = PyArray_SimpleNew(sizeof...(sizes), shape, type);
  if (!array) throw nb::python_error();
  data = static_cast<T*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(array)));
  return nb::steal(array);
}

Tensor tensor_of(const Array& array) {
  constexpr nb::dlpack::dtype kHalf{static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};
  const auto type = array.dtype() == nb::dtype<float>()     ? ElementType::kFloat32
                    : array.dtype() == kHalf                ? ElementType::kFloat16
                    : array.dtype() == nb::dtype<double>()  ? ElementType::kFloat64
                    : array.dtype() == nb::dtype<int32_t>() ? ElementType::kInt32
                                                            : ElementType::kOther;
  return {array.data(), type, int64_t(array.ndim()), array.shape_ptr(), array.stride_ptr()};
}

nb::tuple run(const Node& node, const std::vector<Array>& inputs,
              const std::optional<std::string>& instruction_set) {
  std::vector<Tensor> tensors;
  for (const Array& input : inputs) tensors.push_back(tensor_of(input));
  Job job = node.bind(tensors);
  const int batch = job.batch, rows = job.recipe.max_det;
  Outputs& out = job.outputs;
  const int real = job.is_double ? NPY_FLOAT64 : NPY_FLOAT32;
  nb::tuple results = nb::make_tuple(
      new_array(NPY_INT32, out.count, batch, 1),
      new_array(real, out.boxes, batch, rows, job.recipe.box_width()),
      new_array(real, out.scores, batch, rows), new_array(NPY_INT32, out.classes, batch, rows),
      new_array(NPY_INT32, out.indices, batch, rows));
  {
    const nb::gil_scoped_release unlocked;
    const cpu::Simd& simd = simd_named(instruction_set);
    cpu::check(job);
    for (int image = 0; image < job.batch; ++image) cpu::run(job, image, simd);
  }
  return results;
}

Matrix matrix_of(const Array& array) {
  const bool is_double = array.dtype() == nb::dtype<double>();
  if (!is_double && array.dtype() != nb::dtype<float>()) refuse("expected float32 or float64");
  return {array.data(), array.stride(0), array.ndim() == 2 ? array.stride(1) : 1, is_double};
}

// The caller explains a refusal, so that the usual call pays for no check in Python.
nb::object keep(const Array& boxes, const Array& scores, const std::optional<Groups>& groups,
                double iou, size_t width) {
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
  int64_t* positions;
  nb::object result = new_array(NPY_INT64, positions, kept.size());
  std::copy(kept.begin(), kept.end(), positions);
  return result;
}

}  // namespace
}  // namespace nmsfuse::python

NB_MODULE(_native, module) {
  using namespace nmsfuse;
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  nb::class_<Node>(module, "Node")
      .def(nb::init<const Attributes&>(), "attributes"_a)
      .def("run", python::run, "inputs"_a, "instruction_set"_a = nb::none());
  module.def("keep", python::keep, "boxes"_a, "scores"_a, "groups"_a.noconvert().none(), "iou"_a,
             "width"_a);
  module.def("instruction_sets", python::instruction_sets);
}
