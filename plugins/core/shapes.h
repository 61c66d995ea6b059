// Boxes in the form in which overlaps are measured.
#pragma once

#include "core/recipe.h"

namespace nmsfuse {

// The corners are ordered, so x1 <= x2 and y1 <= y2.
template <class Real>
struct AxisAligned {
  using Coordinate = Real;

  Real x1, y1, x2, y2;

  // These return false for a box that is not finite.
  NMSFUSE_INLINE bool assign(Real xa, Real ya, Real xb, Real yb) {
    *this = {min(xa, xb), min(ya, yb), max(xa, xb), max(ya, yb)};
    return is_finite(xa) && is_finite(ya) && is_finite(xb) && is_finite(yb);
  }

  template <class Read>
  NMSFUSE_INLINE bool read(Geometry, Read value) {
    return assign(value(0), value(1), value(2), value(3));
  }

  NMSFUSE_INLINE void write(Geometry, Real* out) const {
    out[0] = x1, out[1] = y1, out[2] = x2, out[3] = y2;
  }
};

// A rotated box, or a 3D box with a rotated footprint.
template <class Real>
struct Rotated {
  using Coordinate = Real;

  Real x, y, width, height, angle, cosine, sine, z, depth;

  NMSFUSE_INLINE bool assign(Real cx, Real cy, Real w, Real h, Real radians, Real cz = 0,
                             Real d = 1) {
    *this = {cx, cy, std::abs(w), std::abs(h), radians, 0, 0, cz, std::abs(d)};
    cosine = std::cos(radians), sine = std::sin(radians);
    return is_finite(cx) && is_finite(cy) && is_finite(w) && is_finite(h) && is_finite(radians) &&
           is_finite(cz) && is_finite(d);
  }

  template <class Read>
  NMSFUSE_INLINE bool read(Geometry geometry, Read value) {
    if (geometry == Geometry::kBox3d) {
      return assign(value(0), value(1), value(3), value(4), value(6), value(2), value(5));
    }
    return assign(value(0), value(1), value(2), value(3), value(4));
  }

  NMSFUSE_INLINE void write(Geometry geometry, Real* out) const {
    out[0] = x, out[1] = y;
    if (geometry == Geometry::kBox3d) {
      out[2] = z, out[3] = width, out[4] = height, out[5] = depth, out[6] = angle;
    } else {
      out[2] = width, out[3] = height, out[4] = angle;
    }
  }
};

template <class Real>
NMSFUSE_INLINE bool has_area(const AxisAligned<Real>& box) {
  return box.x1 < box.x2 && box.y1 < box.y2;
}

template <class Real>
NMSFUSE_INLINE bool has_area(const Rotated<Real>& box) {
  return box.width > 0 && box.height > 0;
}

// The type of a shape's coordinates.
template <class Shape>
using RealOf = typename Shape::Coordinate;

using Box = AxisAligned<float>;
using RotatedBox = Rotated<float>;

}  // namespace nmsfuse
