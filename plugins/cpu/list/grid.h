// A uniform grid with three axes: the x and y of a box's centre, and its size.
#pragma once

#include "core/shapes.h"

namespace nmsfuse::cpu {

struct Grid {
  static constexpr int kAxes = 3;

  struct Place {
    float at[kAxes];
  };
  struct Axis {
    float low, scale, last;
    int stride;
  };

  static NMSFUSE_INLINE Place place_of(const Box& box, float size_scale) {
    const float size = max(fabsf(box.x2 - box.x1), fabsf(box.y2 - box.y1));
    return {{box.x1 + box.x2, box.y1 + box.y2, size * size_scale}};
  }

  NMSFUSE_INLINE int cell_of(const Box& box) const {
    const Place place = place_of(box, size_scale);
    const auto along = [&](int i) {
      const Axis& axis = axes[i];
      return int(clamped((place.at[i] - axis.low) * axis.scale, 0.0f, axis.last)) * axis.stride;
    };
    return along(0) + along(1) + along(2);
  }

  float size_scale;
  Axis axes[kAxes];
  int rows = 0, columns = 0;
};

}  // namespace nmsfuse::cpu
