#include "batch/pack.h"

#include <algorithm>
#include <cmath>

#include "batch/random.h"

namespace vlfast::batch {
namespace {

constexpr int kOptionSegment = 1;
constexpr double kZeroedShare = 0.9;  // of the chosen regions
constexpr double kMaskedShare = 0.8;  // of the tokens that BERT's rule chooses

int size(const Ints& values) { return static_cast<int>(values.size()); }

void keep(Stream& stream, Ints& role, int row) {
  role.push_back(size(stream.kept));
  stream.kept.push_back(row);
}

void close_group(Stream& stream, int start, int common_end, int end) {
  const int first_kept = stream.groups.empty() ? 0 : stream.groups.back();
  stream.groups.insert(stream.groups.end(),
                       {start, common_end, end, first_kept, size(stream.kept)});
}

class Packer {
 public:
  explicit Packer(const PackRules& rules) : rules_(rules) {}

  void add(const Piece& piece) {
    const std::vector<bool> chosen = choose_regions(piece);
    if (rules_.shared) {
      add_shared(piece);
      add_image(piece, chosen, piece.first_option == 0, piece.end_option - piece.first_option);
      return;
    }
    for (int option = piece.first_option; option < piece.end_option; ++option) {
      add_joint(*piece.round, option);
      add_image(piece, chosen, true, 1);
    }
  }

  Packed out;

 private:
  int rows() const { return size(out.tokens); }

  bool is_word(int token) const { return token != rules_.cls && token != rules_.sep; }

  void label(int row, int value) {
    keep(out.text, out.text.masked, row);
    out.text.labels.push_back(value);
  }

  // Hides the token at random; `scored` says whether this copy of it enters the loss.
  void add_token(int token, int segment, int position, Random* random, bool scored) {
    if (random && !rules_.most_masked && rules_.token_rate > 0 && is_word(token) &&
        random->chance(rules_.token_rate)) {
      if (scored && rules_.predict_words) label(rows(), token);
      token = rules_.as_vilbert ? disguise(token, *random) : rules_.mask;
    }
    out.tokens.push_back(token);
    out.segments.push_back(segment);
    out.positions.push_back(position);
  }

  void add_context(const Round& round, Random& random, bool scored) {
    for (int i = 0; i < size(round.context); ++i) {
      if (!round.labels.empty()) label(rows(), round.labels[i]);
      add_token(round.context[i], round.segments[i], i, &random, scored);
    }
  }

  void add_option(const Round& round, int option, Random* random) {
    int position = size(round.context);
    for (int i = round.option_offsets[option]; i < round.option_offsets[option + 1]; ++i) {
      if (!round.labels.empty()) label(rows(), round.labels[position]);
      add_token(round.option_tokens[i], kOptionSegment, position++, random, true);
    }
  }

  void add_joint(const Round& round, int option) {
    const int start = rows();
    Random random(round.key, Purpose::kTokens, round.option_ids[option]);
    keep(out.text, out.text.pooled, start);
    add_context(round, random, true);
    add_option(round, option, &random);
    if (rules_.most_masked && rules_.token_rate > 0) mask_as_bert(start, random);
    close_group(out.text, start, rows(), rows());
  }

  // Of the chosen tokens that do not become MASK, half become random ones and half stay.
  int disguise(int token, Random& random) const {
    if (random.chance(kMaskedShare)) return rules_.mask;
    return random.chance(0.5) ? random.below(rules_.vocabulary) : token;
  }

  // Chooses a fixed share of the last sequence, and at least one token.
  void mask_as_bert(int start, Random& random) {
    int left = static_cast<int>(std::count_if(out.tokens.begin() + start, out.tokens.end(),
                                              [&](int token) { return is_word(token); }));
    const int share = static_cast<int>(std::nearbyint((rows() - start) * rules_.token_rate));
    int wanted = std::clamp(share, 1, rules_.most_masked);
    for (int row = start; row < rows(); ++row) {
      int32_t& token = out.tokens[row];
      if (!is_word(token) || random.below(left--) >= wanted) continue;
      --wanted;
      label(row, token);
      token = disguise(token, random);
    }
  }

  // Every piece of a round repeats the same masked context, and only the first is scored on it.
  void add_shared(const Piece& piece) {
    const int start = rows();
    Random random(piece.round->key, Purpose::kTokens);
    add_context(*piece.round, random, piece.first_option == 0);
    const int context_end = rows();
    for (int row = start; row < context_end; ++row) out.context_rows.push_back(row);
    out.own.resize(2 * context_end, 0);
    for (int option = piece.first_option; option < piece.end_option; ++option) {
      const int first = rows();
      add_option(*piece.round, option, nullptr);
      for (int row = first; row < rows(); ++row) out.own.insert(out.own.end(), {first, rows()});
      keep(out.text, out.text.pooled, rows() - 1);
    }
    close_group(out.text, start, context_end, rows());
  }

  // One draw a round. By VisDial-BERT's rule the whole-image row may be zeroed but enters no loss,
  // and one more real region is always chosen without being zeroed.
  std::vector<bool> choose_regions(const Piece& piece) {
    std::vector<bool> chosen(piece.regions);
    if (rules_.region_rate == 0 || piece.regions == 0) return chosen;
    Random random(piece.round->key, Purpose::kRegions);
    for (int i = rules_.as_vilbert ? 1 : 0; i < piece.regions; ++i) {
      chosen[i] = random.chance(rules_.region_rate);
      if (chosen[i] && random.chance(kZeroedShare)) out.zeroed.push_back(piece.first_region + i);
    }
    if (!rules_.as_vilbert && piece.regions > 1) chosen[1 + random.below(piece.regions - 1)] = true;
    return chosen;
  }

  void add_image(const Piece& piece, const std::vector<bool>& chosen, bool scored, int options) {
    if (piece.regions == 0) return;
    Stream& vision = out.vision;
    const int start = size(out.sources), end = start + piece.regions;
    out.option_images.insert(out.option_images.end(), options, size(vision.pooled));
    keep(vision, vision.pooled, start);
    for (int i = 0; i < piece.regions; ++i) {
      out.sources.push_back(piece.first_region + i);
      if (i > 0 && scored && chosen[i]) {
        keep(vision, vision.masked, start + i);
        vision.labels.push_back(piece.first_region + i);
      }
    }
    close_group(vision, start, end, end);
  }

  const PackRules& rules_;
};

}  // namespace

Packed pack(const std::vector<Piece>& pieces, const PackRules& rules) {
  Packer packer(rules);
  for (const Piece& piece : pieces) packer.add(piece);
  return std::move(packer.out);
}

}  // namespace vlfast::batch
