#pragma once

#ifdef _WIN32
#define NMSFUSE_API __declspec(dllexport)
#else
#define NMSFUSE_API __attribute__((visibility("default")))
#endif
