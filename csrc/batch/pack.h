// From rounds to the packed rows of both streams, with their masks.
#pragma once

#include "batch/round.h"

namespace vlfast::batch {

// Some of one round's options, and where its image lies in the batch's table of regions.
struct Piece {
  const Round* round;
  int first_option, end_option;
  int first_region, regions;  // counts the whole-image row; 0 without images
};

struct PackRules {
  bool shared;
  int cls, sep, mask;
  double token_rate, region_rate;
  // With 0, each token becomes MASK at `token_rate`. Otherwise joint sequences follow BERT's rule.
  int most_masked;
  int vocabulary;  // the random tokens of BERT's rule are below this
  // ViLBERT's rule: tokens are chosen at `token_rate` and then treated as by BERT. The whole-image
  // row is never chosen, and no region is forced.
  bool as_vilbert;
  bool predict_words;  // without it, hidden tokens enter no loss
};

// A group is rows that attend together: a sequence, or in shared mode a piece.
struct Stream {
  Ints groups;          // [groups, 5]: first row, end of the common rows, end, first kept, end kept
  Ints kept;            // the rows that heads read
  Ints pooled, masked;  // positions in `kept`
  Ints labels;          // per masked row: the original token, its round's label, or the region
};

struct Packed {
  Stream text, vision;
  Ints tokens, segments, positions;
  Ints own;            // shared mode: [text rows, 2], the row's option
  Ints context_rows;   // shared mode: the text rows that regions see
  Ints sources;        // per vision row: its region in the table
  Ints option_images;  // per option: its vision group
  Ints zeroed;         // regions in the table whose features are hidden
};

Packed pack(const std::vector<Piece>& pieces, const PackRules& rules);

}  // namespace vlfast::batch
