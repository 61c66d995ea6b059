#include "tensorrt/fields.h"

#include <algorithm>
#include <cstring>

namespace nmsfuse::tensorrt {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldCollection;
using Type = nvinfer1::PluginFieldType;

// Copied, since a deserialised field need not be aligned.
template <class T>
std::vector<double> numbers_of(const PluginField& field) {
  std::vector<T> values(field.length);
  std::memcpy(values.data(), field.data, values.size() * sizeof(T));
  return {values.begin(), values.end()};
}

Attribute attribute_of(const PluginField& field) {
  const auto* text = static_cast<const char*>(field.data);
  if (field.type == Type::kCHAR) return std::string(text, std::find(text, text + field.length, 0));
  if (field.type == Type::kFLOAT32) return numbers_of<float>(field);
  if (field.type == Type::kFLOAT64) return numbers_of<double>(field);
  if (field.type == Type::kINT32) return numbers_of<int32_t>(field);
  if (field.type == Type::kINT64) return numbers_of<int64_t>(field);
  refuse("attribute ", field.name, " must be text, float32, float64, int32 or int64");
}

}  // namespace

const PluginFieldCollection& declared_fields() {
  static const std::vector<PluginField> fields = [] {
    std::vector<PluginField> list;
    for (const auto& [name, type] : known_attributes()) {
      const bool is_text = type == AttributeType::kText, is_float = type == AttributeType::kFloat;
      const bool is_single = is_float || type == AttributeType::kInteger;
      list.emplace_back(name, nullptr,
                        is_text    ? Type::kCHAR
                        : is_float ? Type::kFLOAT32
                                   : Type::kINT32,
                        is_single ? 1 : 0);
    }
    return list;
  }();
  static const PluginFieldCollection collection{static_cast<int32_t>(fields.size()), fields.data()};
  return collection;
}

Attributes attributes_of(const PluginFieldCollection& fields) {
  Attributes attributes;
  for (int i = 0; i < fields.nbFields; ++i) {
    const PluginField& field = fields.fields[i];
    if (field.data && field.length > 0) attributes[field.name] = attribute_of(field);
  }
  return attributes;
}

StoredFields::StoredFields(Attributes attributes) : attributes_(std::move(attributes)) {
  for (const auto& [name, value] : attributes_) {
    if (const auto* text = std::get_if<std::string>(&value)) {
      fields_.emplace_back(name.c_str(), text->c_str(), Type::kCHAR, int32_t(text->size() + 1));
    } else {
      const auto& numbers = std::get<std::vector<double>>(value);
      fields_.emplace_back(name.c_str(), numbers.data(), Type::kFLOAT64, int32_t(numbers.size()));
    }
  }
  collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
}

}  // namespace nmsfuse::tensorrt
