#include <algorithm>
#include <initializer_list>
#include <type_traits>

#include "core/node.h"

namespace nmsfuse {
namespace {

using Names = std::initializer_list<const char*>;
constexpr int kMaxInputs = 64;

template <class T>
constexpr bool kIsReal = std::is_same_v<T, float> || std::is_same_v<T, Parameter>;

// The only list of attributes. It gives each one's name, its member of the node and its range.
template <class Visitor>
void visit_attributes(Node& node, Visitor& visit) {
  Recipe& recipe = node.recipe;
  visit.choice("geometry", recipe.geometry, {"box", "rotated", "box3d"});
  visit.choice("overlap", recipe.overlap, {"iou", "diou", "ios", "probiou", "bev", "volume"});
  visit.choice("rank", recipe.rank, {"score", "quality"});
  visit.choice("suppressors", recipe.suppressors, {"kept", "better", "selected"});
  visit.choice("decay", recipe.decay, {"none", "gaussian", "linear"});
  visit.choice("penalty", recipe.penalty, {"product", "distance", "matrix"});
  visit.choice("vote", recipe.vote,
               {"none", "weighted", "weighted-first", "variance", "relocation"});
  visit.number("adaptive", recipe.adaptive, 0, 1);
  visit.number("score", recipe.score, 0, 1);
  visit.number("iou", recipe.iou, 0, 1);
  visit.number("max_det", recipe.max_det, 1, kMaxDet);
  visit.number("top_k", recipe.top_k, 0, kMaxScores);
  visit.number("multi_label", recipe.multi_label, 0, 1);
  visit.number("agnostic", recipe.agnostic, 0, 1);
  visit.number("plus_one", recipe.plus_one, 0, 1);
  visit.number("beta", recipe.beta, FLT_MIN, FLT_MAX);
  visit.number("sigma", recipe.sigma, FLT_MIN, FLT_MAX);
  visit.number("min_score", recipe.min_score, -1, 1);
  visit.number("vote_iou", recipe.vote_iou, -1, 1);
  visit.number("vote_sigma", recipe.vote_sigma, FLT_MIN, FLT_MAX);
  visit.number("proximity", recipe.proximity, 0, 4);
  visit.number("include_top", recipe.include_top, 0, 1);

  Codec& codec = node.codec;
  visit.number("classes", codec.classes, 0, kMaxClasses);
  visit.choice("coding", codec.coding, {"corners", "center", "exponent", "sigmoid", "distance"});
  visit.number("bins", codec.bins, 1, kMaxBins);
  visit.number("y_first", codec.y_first, 0, 1);
  visit.number("size_scale", codec.size_scale, -FLT_MAX, FLT_MAX);
  visit.number("per_class_boxes", codec.per_class_boxes, 0, 1);
  visit.number("logits", codec.logits, 0, 1);
  visit.number("root_score", codec.root_score, 0, 1);

  visit.fields("boxes", node.boxes, kMaxLevels);
  visit.fields("scores", node.scores, kMaxLevels);
  visit.fields("objectness", node.objectness, kMaxLevels);
  visit.fields("angles", node.angles, 1);
  visit.fields("labels", node.labels, 1);
  visit.fields("quality", node.quality, 1);
  visit.fields("density", node.density, 1);
  visit.fields("variances", node.variances, 1);
  visit.number("priors_input", node.priors_input, -1, kMaxInputs);
  visit.number("score_threshold_input", node.score_threshold_input, -1, kMaxInputs);
  visit.number("iou_threshold_input", node.iou_threshold_input, -1, kMaxInputs);
  visit.number("class_scores_input", node.class_scores_input, -1, kMaxInputs);
  visit.number("class_groups_input", node.class_groups_input, -1, kMaxInputs);
}

struct Lister {
  template <class Enum>
  void choice(const char* name, Enum&, Names) {
    list.push_back({name, AttributeType::kText});
  }

  template <class T>
  void number(const char* name, T&, double, double) {
    const bool is_float = kIsReal<T>;
    list.push_back({name, is_float ? AttributeType::kFloat : AttributeType::kInteger});
  }

  void fields(const char* name, std::vector<Field>&, int) {
    list.push_back({name, AttributeType::kIntegers});
  }

  std::vector<AttributeInfo> list;
};

class Reader {
 public:
  explicit Reader(const Attributes& attributes) : attributes_(attributes) {}

  template <class Enum>
  void choice(const char* name, Enum& target, Names names) {
    const auto* text = find<std::string>(name, "a string");
    if (!text) return;
    const auto found = std::find(names.begin(), names.end(), *text);
    if (found == names.end()) {
      std::string listed;
      for (const char* option : names) listed += (listed.empty() ? "" : ", ") + std::string(option);
      refuse("attribute ", name, " must be one of ", listed);
    }
    target = static_cast<Enum>(found - names.begin());
  }

  template <class T>
  void number(const char* name, T& target, double low, double high) {
    const auto* numbers = find<std::vector<double>>(name, "a number");
    if (!numbers) return;
    if (numbers->size() != 1) refuse("attribute ", name, " must be one number");
    target = checked<T>(name, numbers->front(), low, high);
  }

  void fields(const char* name, std::vector<Field>& target, int most) {
    const auto* numbers = find<std::vector<double>>(name, "a list of integers");
    if (!numbers) return;
    if (*numbers == std::vector<double>{-1}) return target.clear();
    if (numbers->size() % 3 != 0 || numbers->size() > size_t(3 * most)) {
      refuse("attribute ", name, " must hold up to ", most,
             " triples of input, channels first, first channel");
    }
    target.clear();
    for (auto next = numbers->begin(); next != numbers->end(); next += 3) {
      target.push_back({checked<int>(name, next[0], 0, kMaxInputs),
                        checked<bool>(name, next[1], 0, 1),
                        checked<int>(name, next[2], 0, kMaxScores)});
    }
  }

 private:
  template <class Value>
  const Value* find(const char* name, const char* expected) const {
    const auto entry = attributes_.find(name);
    if (entry == attributes_.end()) return nullptr;
    const auto* value = std::get_if<Value>(&entry->second);
    if (!value) refuse("attribute ", name, " must be ", expected);
    return value;
  }

  template <class T>
  static T checked(const char* name, double value, double low, double high) {
    const bool needs_whole = !kIsReal<T>;
    if (!(value >= low && value <= high) || (needs_whole && value != std::floor(value))) {
      refuse("attribute ", name, " must be ", needs_whole ? "a whole number " : "", "from ", low,
             " to ", high, ", not ", value);
    }
    return static_cast<T>(value);
  }

  const Attributes& attributes_;
};

void check_parts(const Recipe& recipe) {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) refuse("attributes do not fit together: ", rule);
  };
  const Overlap overlap = recipe.overlap;
  const bool axis_aligned = recipe.geometry == Geometry::kBox;
  const bool selected = recipe.suppressors == Suppressors::kSelected;
  const bool kept = recipe.suppressors == Suppressors::kKept;
  const bool weighted = recipe.vote == Vote::kWeighted || recipe.vote == Vote::kWeightedFirst;
  require((overlap == Overlap::kBev || overlap == Overlap::kVolume) ==
              (recipe.geometry == Geometry::kBox3d),
          "overlaps bev and volume go with geometry box3d");
  require(overlap != Overlap::kProbiou || !axis_aligned, "overlap probiou needs geometry rotated");
  require(axis_aligned || (overlap != Overlap::kDiou && recipe.vote == Vote::kNone &&
                           recipe.penalty != Penalty::kDistance && !recipe.plus_one),
          "diou, votes, the distance penalty and plus_one need geometry box");
  require(recipe.penalty == Penalty::kProduct || (recipe.decays() && !selected),
          "a penalty needs a decay, and suppressors kept or better");
  require(recipe.vote == Vote::kNone || (weighted ? kept : selected),
          "weighted votes need suppressors kept; other votes need suppressors selected");
  require(recipe.vote != Vote::kRelocation || !recipe.decays(), "relocation takes no decay");
  require(recipe.rank == Rank::kScore || (kept && !recipe.decays() && recipe.vote == Vote::kNone),
          "rank quality needs suppressors kept, no decay and no vote");
}

void check_fields(const Node& node) {
  const size_t levels = node.scores.size();
  if (levels == 0 || node.boxes.size() != levels ||
      (!node.objectness.empty() && node.objectness.size() != levels)) {
    refuse("attributes scores, boxes and objectness must list the same levels");
  }
  const auto require = [](bool needed, const std::vector<Field>& field, const char* name) {
    if (needed && field.empty()) refuse("this method needs the attribute ", name);
  };
  require(node.recipe.rank == Rank::kQuality, node.quality, "quality");
  require(node.recipe.adaptive, node.density, "density");
  require(node.recipe.vote == Vote::kVariance, node.variances, "variances");
  if (!node.labels.empty() && node.codec.classes == 0) refuse("labels need the attribute classes");
  if (!node.angles.empty() && node.recipe.geometry != Geometry::kRotated) {
    refuse("attribute angles needs geometry rotated");
  }
}

}  // namespace

const std::vector<AttributeInfo>& known_attributes() {
  static const std::vector<AttributeInfo> list = [] {
    Node node;
    Lister lister;
    visit_attributes(node, lister);
    return lister.list;
  }();
  return list;
}

Node::Node(const Attributes& attributes) {
  const auto& known = known_attributes();
  for (const auto& entry : attributes) {
    const auto matches = [&](const AttributeInfo& info) { return entry.first == info.name; };
    if (std::none_of(known.begin(), known.end(), matches))
      refuse("unknown attribute ", entry.first);
  }
  Reader reader(attributes);
  visit_attributes(*this, reader);
  check_parts(recipe);
  check_fields(*this);
}

}  // namespace nmsfuse
