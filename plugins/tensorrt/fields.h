// TensorRT's plugin fields, to and from the node's attributes.
#pragma once

#include <NvInferRuntime.h>

#include "core/attributes.h"

namespace nmsfuse::tensorrt {

// What the ONNX parser should pass on. It drops any other attribute in silence.
const nvinfer1::PluginFieldCollection& declared_fields();

Attributes attributes_of(const nvinfer1::PluginFieldCollection& fields);

// Attributes as fields that an engine can store.
class StoredFields {
 public:
  explicit StoredFields(Attributes attributes);
  StoredFields(const StoredFields&) = delete;

  const Attributes& attributes() const { return attributes_; }
  const nvinfer1::PluginFieldCollection& collection() const { return collection_; }

 private:
  Attributes attributes_;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

}  // namespace nmsfuse::tensorrt
