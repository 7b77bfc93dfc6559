// Parses JSON records into columns, and infers their types in the same pass.
// formats/text/parsed.py describes the result.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "json_reader.h"

namespace feedline {
namespace json {
namespace {

// More keys than the limits on columns allow. It bounds the memory that one object can take.
constexpr size_t kMostKeys = 1 << 17;

// The values at one path. Nulls take no room, since most records may lack most keys.
struct Node {
  std::string key;
  Kind kind = Kind::kNull;
  int64_t count = 0;
  std::vector<int64_t> places;  // Each value's place among its parent's. Empty while none is null.
  std::vector<int64_t> values;  // Numbers, or the offsets of strings and lists.
  std::vector<char> bytes;      // Booleans, or text.
  std::vector<std::unique_ptr<Node>> children;  // An object's members, or one for a list's items.
  std::unordered_map<std::string_view, Node*> by_key;
  int64_t mentions = 0, last_mention = -1;  // How many of the parent's objects have the key.
  uint32_t token = 0;                       // Its value in the current object.
  size_t member = 0;
  std::vector<int64_t> lone_surrogates;  // The rows that hold one. Only columns have these.

  // The member with this key, which is most often the one at `expected`.
  Node* find(std::string_view name, size_t expected, bool may_add) {
    if (expected < children.size() && children[expected]->key == name)
      return children[expected].get();
    if (const auto found = by_key.find(name); found != by_key.end()) return found->second;
    if (!may_add || children.size() >= kMostKeys) return nullptr;
    Node* const child = children.emplace_back(std::make_unique<Node>()).get();
    child->key = name;
    return by_key[child->key] = child;
  }

  // Changes the kind to one that also holds `other`, if there is one.
  bool widen(Kind other) {
    if (kind == Kind::kNull) {
      if (other == Kind::kString || other == Kind::kList) values.push_back(0);
      if (other == Kind::kList) children.push_back(std::make_unique<Node>());
    } else if (other == Kind::kInt) {
      return kind == Kind::kWide || kind == Kind::kFloat;
    } else if (kind != Kind::kInt || (other != Kind::kWide && other != Kind::kFloat)) {
      return false;
    } else if (other == Kind::kFloat) {
      for (int64_t& value : values) value = bits_of(static_cast<double>(value));
    }
    kind = other;
    return true;
  }
};

class Builder {
 public:
  Node root;
  std::vector<int64_t> bad_rows;
  size_t widest = 0;

  Builder(int most_nesting, bool takes_all, bool as_text)
      : reader_(most_nesting), takes_all_(takes_all), as_text_(as_text) {}

  void add_record(std::string_view record, int64_t row) {
    if (!reader_.read(record)) return bad_rows.push_back(row);
    find_members(root, 0, row, takes_all_);
    const size_t width = pending_.size();
    widest = std::max(widest, width);
    for (size_t i = 0; i < width; ++i) {
      Node& column = *pending_[i];
      Token& token = reader_.tokens[column.token];
      if (as_text_ && token.kind != Kind::kNull) {
        const std::string_view text = reader_.members[column.member];
        token = {Kind::kString, false, token.next, static_cast<int64_t>(text.size()), text.data()};
      }
      has_lone_surrogate_ = false;
      if (!add(column, column.token, row)) column.kind = Kind::kOdd;
      if (has_lone_surrogate_) column.lone_surrogates.push_back(row);
    }
    pending_.clear();
  }

 private:
  Reader reader_;
  const bool takes_all_, as_text_;
  bool has_lone_surrogate_ = false;
  std::vector<Node*> pending_;  // The members of the objects that are being added.

  // Puts an object's members on `pending_`. Of a repeated key, the last value counts.
  bool find_members(Node& node, uint32_t at, int64_t place, bool may_add) {
    const std::vector<Token>& tokens = reader_.tokens;
    bool fits = true;
    size_t member = 0;
    for (uint32_t key = at + 1; key < tokens[at].next; key = tokens[key + 1].next, ++member) {
      const std::string_view name(tokens[key].text, tokens[key].value);
      Node* const child = node.find(name, member, may_add);
      fits &= child && !tokens[key].has_lone_surrogate;
      if (!child) continue;
      if (child->last_mention != place) pending_.push_back(child), ++child->mentions;
      child->last_mention = place, child->token = key + 1, child->member = member;
    }
    return fits;
  }

  // Adds the value at a token, and says whether it has the kind of the others.
  bool add(Node& node, uint32_t at, int64_t place) {
    const Token& token = reader_.tokens[at];
    if (token.kind == Kind::kNull) return true;
    if (token.kind == Kind::kOdd || (token.kind != node.kind && !node.widen(token.kind)))
      return false;
    if (place != node.count) {
      while (static_cast<int64_t>(node.places.size()) < node.count)
        node.places.push_back(static_cast<int64_t>(node.places.size()));
      node.places.push_back(place);
    }
    const int64_t own = node.count++;
    switch (node.kind) {
      case Kind::kBool: node.bytes.push_back(static_cast<char>(token.value)); return true;
      case Kind::kString:
        // Half of a pair is not UTF-8, so its text is left empty, and its row is a fault.
        if (!token.has_lone_surrogate)
          node.bytes.insert(node.bytes.end(), token.text, token.text + token.value);
        node.values.push_back(static_cast<int64_t>(node.bytes.size()));
        has_lone_surrogate_ |= token.has_lone_surrogate;
        return true;
      case Kind::kList: {
        int64_t items = node.values.back();
        for (uint32_t item = at + 1; item < token.next; item = reader_.tokens[item].next)
          if (!add(*node.children[0], item, items++)) return false;
        node.values.push_back(items);
        return true;
      }
      case Kind::kObject: {
        const size_t first = pending_.size();
        bool fits = find_members(node, at, own, true);
        for (size_t i = first; fits && i < pending_.size(); ++i)
          fits = add(*pending_[i], pending_[i]->token, own);
        pending_.resize(first);
        return fits;
      }
      default:
        const bool is_converted = node.kind == Kind::kFloat && token.kind == Kind::kInt;
        node.values.push_back(is_converted ? bits_of(static_cast<double>(token.value))
                                           : token.value);
        return true;
    }
  }
};

bool is_uneven(const Node& node) {
  return std::any_of(node.children.begin(), node.children.end(), [&](const auto& child) {
    return (node.kind == Kind::kObject && child->mentions != node.count) || is_uneven(*child);
  });
}

// (kind, places, values, inner), for a node whose parent has `size` places.
nb::tuple exported(Node& node, int64_t size) {
  nb::object kind = nb::none(), places = nb::none(), values = nb::none(), inner = nb::none();
  if (node.count < size) {
    for (auto place = static_cast<int64_t>(node.places.size()); place < node.count; ++place)
      node.places.push_back(place);
    places = to_array(std::move(node.places));
  }
  const auto pair = [](const char* name, nb::handle second) {
    nb::list list;
    list.append(name), list.append(second);
    return list;
  };
  switch (node.kind) {
    case Kind::kNull: break;
    case Kind::kOdd: kind = pair("odd", nb::str("fits no single type")); break;
    case Kind::kBool:
      kind = nb::str("bool"), values = to_array(std::move(node.bytes), NPY_BOOL);
      break;
    case Kind::kInt:
    case Kind::kWide:
      kind = nb::str(node.kind == Kind::kInt ? "int" : "wide");
      values = to_array(std::move(node.values));
      break;
    case Kind::kFloat:
      kind = nb::str("float"), values = to_array(std::move(node.values), NPY_FLOAT64);
      break;
    case Kind::kString:
      kind = nb::str("string"), values = to_array(std::move(node.values));
      inner = to_array(std::move(node.bytes), NPY_UINT8);
      break;
    case Kind::kList: {
      const nb::tuple items = exported(*node.children[0], node.values.back());
      kind = pair("list", items[0]), values = to_array(std::move(node.values)), inner = items;
      break;
    }
    case Kind::kObject: {
      nb::dict kinds, members;
      for (const auto& child : node.children) {
        const nb::object key = to_str(child->key, "strict");
        const nb::tuple member = exported(*child, node.count);
        kinds[key] = member[0], members[key] = member;
      }
      kind = kinds, inner = members;
    }
  }
  return nb::make_tuple(kind, places, values, inner);
}

nb::tuple parse_json(nb::handle data, nb::handle starts, nb::handle lengths,
                     const std::optional<std::vector<nb::bytes>>& names, bool as_text,
                     int most_nesting) {
  require(most_nesting <= 1024, "most_nesting is too large for the stack");
  const std::vector<std::string_view> records = ranges_of(data, starts, lengths);
  const auto rows = static_cast<int64_t>(records.size());
  Builder builder(most_nesting, !names, as_text);
  if (names)
    for (const nb::bytes& name : *names) builder.root.find({name.c_str(), name.size()}, 0, true);
  {
    nb::gil_scoped_release unlocked;
    for (int64_t row = 0; row < rows; ++row) builder.add_record(records[row], row);
  }
  nb::dict columns, lone_surrogates;
  nb::list uneven;
  for (const auto& column : builder.root.children) {
    if (!column->mentions) continue;
    const nb::object name = to_str(column->key, "surrogatepass");
    if (is_uneven(*column)) uneven.append(name);
    if (!column->lone_surrogates.empty())
      lone_surrogates[name] = to_array(std::move(column->lone_surrogates));
    columns[name] = exported(*column, rows);
  }
  return nb::make_tuple(columns, uneven, builder.widest, to_array(std::move(builder.bad_rows)),
                        lone_surrogates);
}

}  // namespace
}  // namespace json

void bind_json(nb::module_& module) {
  module.def("parse_json", json::parse_json, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg());
}

}  // namespace feedline
