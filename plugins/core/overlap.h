// How much two boxes overlap, from 0 to 1. Compile with fused multiply-add off.
#pragma once

#include "core/shapes.h"

namespace nmsfuse {

template <class Real>
struct Point {
  Real x, y;
};

// The next three functions also run on SIMD vectors.
template <class Real>
NMSFUSE_INLINE Real overlap_ratio(const Recipe& recipe, Real shared, Real size_a, Real size_b) {
  const bool of_smaller = recipe.overlap == Overlap::kIos;
  const Real whole = of_smaller ? nmsfuse::min(size_a, size_b) : size_a + size_b - shared;
  return clamped<Real>(ratio(shared, whole), 0, 1);
}

template <class Real>
NMSFUSE_INLINE Real area(const Recipe& recipe, const AxisAligned<Real>& box) {
  const Real one(recipe.extra_pixel());
  return (box.x2 - box.x1 + one) * (box.y2 - box.y1 + one);
}

// The width and height that two boxes share. One is zero or less if they are apart.
template <class Real>
NMSFUSE_INLINE Point<Real> shared_sides(const Recipe& recipe, const AxisAligned<Real>& a,
                                        const AxisAligned<Real>& b) {
  const Real one(recipe.extra_pixel());
  return {nmsfuse::min(a.x2, b.x2) - nmsfuse::max(a.x1, b.x1) + one,
          nmsfuse::min(a.y2, b.y2) - nmsfuse::max(a.y1, b.y1) + one};
}

template <class Real>
NMSFUSE_INLINE AxisAligned<Real> enclosing(const AxisAligned<Real>& a, const AxisAligned<Real>& b) {
  return {min(a.x1, b.x1), min(a.y1, b.y1), max(a.x2, b.x2), max(a.y2, b.y2)};
}

// The squared distance between centres over the enclosing box's squared diagonal, to the beta.
template <class Real>
NMSFUSE_INLINE Real distance_term(const Recipe& recipe, const AxisAligned<Real>& a,
                                  const AxisAligned<Real>& b) {
  const AxisAligned<Real> both = enclosing(a, b);
  const Real apart =
      square(((a.x1 + a.x2) - (b.x1 + b.x2)) / 2) + square(((a.y1 + a.y2) - (b.y1 + b.y2)) / 2);
  const Real diagonal = square(both.x2 - both.x1) + square(both.y2 - both.y1);
  return std::pow(ratio(apart, diagonal), as<Real>(recipe.beta));
}

// R-NMS's proximity is how far the corners are apart, in units of the enclosing box.
template <class Real>
NMSFUSE_INLINE Real proximity(const AxisAligned<Real>& a, const AxisAligned<Real>& b) {
  const AxisAligned<Real> both = enclosing(a, b);
  return ratio(std::abs(a.x1 - b.x1) + std::abs(a.x2 - b.x2), both.x2 - both.x1) +
         ratio(std::abs(a.y1 - b.y1) + std::abs(a.y2 - b.y2), both.y2 - both.y1);
}

template <class Real>
NMSFUSE_INLINE Real overlap(const Recipe& recipe, const AxisAligned<Real>& a,
                            const AxisAligned<Real>& b) {
  const Point<Real> sides = shared_sides(recipe, a, b);
  if (sides.x <= 0 || sides.y <= 0) return 0;
  const Real value = overlap_ratio(recipe, sides.x * sides.y, area(recipe, a), area(recipe, b));
  if (recipe.overlap != Overlap::kDiou) return value;
  return max<Real>(value - distance_term(recipe, a, b), 0);
}

// `b`'s centre, and the direction of its width, in `a`'s own axes.
template <class Real>
NMSFUSE_INLINE Point<Real> center_seen_from(const Rotated<Real>& a, const Rotated<Real>& b) {
  const Real dx = b.x - a.x, dy = b.y - a.y;
  return {dx * a.cosine + dy * a.sine, dy * a.cosine - dx * a.sine};
}

template <class Real>
NMSFUSE_INLINE Point<Real> heading_seen_from(const Rotated<Real>& a, const Rotated<Real>& b) {
  return {b.cosine * a.cosine + b.sine * a.sine, b.sine * a.cosine - b.cosine * a.sine};
}

// One edge's part of the integral of x dy, with x and y clamped to the rectangle +-half.
template <class Real>
NMSFUSE_INLINE Real clamped_sweep(Point<Real> from, Point<Real> to, Point<Real> half) {
  const Real y_in = clamped(from.y, -half.y, half.y), y_out = clamped(to.y, -half.y, half.y);
  if (y_in == y_out) return 0;
  const Real slope = (to.x - from.x) / (to.y - from.y);
  const Real x_in = from.x + (y_in - from.y) * slope, x_out = to.x + (y_out - to.y) * slope;
  const Real low = min(x_in, x_out), high = max(x_in, x_out);
  const Real left = clamped<Real>(ratio(-half.x - low, high - low), 0, 1);
  const Real right = clamped<Real>(ratio(high - half.x, high - low), 0, 1);
  const Real middle = (clamped(low, -half.x, half.x) + clamped(high, -half.x, half.x)) / 2;
  return (y_out - y_in) * (half.x * (right - left) + (1 - left - right) * middle);
}

// Applies Green's theorem to `b`'s outline clamped into `a`, which needs no list of vertices.
template <class Real>
NMSFUSE_INLINE Real intersection(const Rotated<Real>& a, const Rotated<Real>& b) {
  const Point<Real> center = center_seen_from(a, b), heading = heading_seen_from(a, b);
  const Point<Real> along{heading.x * b.width / 2, heading.y * b.width / 2};
  const Point<Real> across{-heading.y * b.height / 2, heading.x * b.height / 2};
  const Point<Real> half{a.width / 2, a.height / 2};
  const auto corner = [&](Real p, Real q) {
    return Point<Real>{center.x + (p * along.x + q * across.x),
                       center.y + (p * along.y + q * across.y)};
  };
  Real sum = 0, swept = 0;
  const auto add = [&](Point<Real> from, Point<Real> to) {
    const Real part = clamped_sweep(from, to, half);
    sum += part, swept += std::abs(part);
  };
  add(corner(-1, -1), corner(1, -1));
  add(corner(1, -1), corner(1, 1));
  add(corner(1, 1), corner(-1, 1));
  add(corner(-1, 1), corner(-1, -1));
  // The parts of disjoint boxes cancel only up to rounding, which must not count as touching.
  return sum > swept * Real(1e-6) ? sum : 0;
}

// One minus the Hellinger distance between the boxes' Gaussians. In the boxes' own axes every
// term is positive, so thin boxes lose no precision.
template <class Real>
NMSFUSE_INLINE Real probiou(const Rotated<Real>& a, const Rotated<Real>& b) {
  const Real area_a = a.width * a.height, area_b = b.width * b.height;
  if (!(area_a > 0 && area_b > 0)) return 0;
  const Point<Real> turn = heading_seen_from(a, b);
  const Point<Real> in_a = center_seen_from(a, b), in_b = center_seen_from(b, a);
  const Real determinant =
      square(area_a) + square(area_b) +
      square(turn.x) * (square(a.width * b.height) + square(a.height * b.width)) +
      square(turn.y) * (square(a.width * b.width) + square(a.height * b.height));
  const Real apart = square(a.width * in_a.y) + square(a.height * in_a.x) +
                     square(b.width * in_b.y) + square(b.height * in_b.x);
  const Real distance = 3 * apart / determinant + std::log(determinant / (4 * area_a * area_b)) / 2;
  const Real epsilon = Real(1e-7);
  const Real bounded = max(min<Real>(distance, 100), epsilon);
  return max<Real>(1 - std::sqrt(epsilon - std::expm1(-bounded)), 0);
}

template <class Real>
NMSFUSE_INLINE Real overlap(const Recipe& recipe, const Rotated<Real>& a, const Rotated<Real>& b) {
  if (recipe.overlap == Overlap::kProbiou) return probiou(a, b);
  const Real area_a = a.width * a.height, area_b = b.width * b.height;
  // Working in the smaller box's axes keeps rounding errors small relative to the intersection.
  const bool a_is_smaller = area_a <= area_b;
  const Rotated<Real> frame = a_is_smaller ? a : b, other = a_is_smaller ? b : a;
  const Real shared = intersection(frame, other);
  if (recipe.overlap != Overlap::kVolume) return overlap_ratio(recipe, shared, area_a, area_b);
  const Real rise = b.z - a.z;
  const Real depth = min(a.depth / 2, rise + b.depth / 2) - max(-a.depth / 2, rise - b.depth / 2);
  return overlap_ratio(recipe, shared * max<Real>(depth, 0), area_a * a.depth, area_b * b.depth);
}

}  // namespace nmsfuse
