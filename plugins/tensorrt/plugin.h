#pragma once

#include <NvInferRuntime.h>

namespace nmsfuse::tensorrt {

nvinfer1::IPluginCreatorV3One& creator();

// Errors go to the logger that this finds, or else to standard error.
void set_logger_finder(nvinfer1::ILoggerFinder* finder);

}  // namespace nmsfuse::tensorrt
