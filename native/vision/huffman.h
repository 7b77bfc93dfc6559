// Entropy decoding of baseline JPEG, in place of libjpeg-turbo's own. It gives the same
// coefficients, and gives up on anything unusual or damaged.
#pragma once

#include <cstdio>
#include <vector>

// This needs the headers above.
#include <jpeglib.h>

#include "scratch.h"

namespace feedline::vision {

// One of a file's Huffman tables, for reading a symbol at a time.
struct Code {
  static constexpr int kBits = 9;
  struct Symbol {
    uint8_t length, value;  // the length is 0 if there is no such code
  };
  Symbol short_codes[1 << kBits];
  uint32_t limit[17];  // by length: the first 16 bits of its codes are less than this
  int offset[17];      // by length: a code plus this is its index in `values`
  uint8_t values[256];

  void build(const JHUFF_TBL& table);
  Symbol find(uint64_t bits) const;
};

// An AC table, for reading two coefficients at a time wherever both codes fit in its index.
struct PairTable {
  static constexpr int kBits = 11;
  // An entry for one symbol has the same first and last coefficient.
  struct Entry {
    uint8_t bits;     // taken by the codes and values together
    uint8_t advance;  // in zigzag order; or kEndOfBlock, or kReadSingly
    uint8_t first_advance;
    uint8_t first_shift;  // brings the first value down from the top of 64 bits
    uint16_t first_mask, last_mask;
  };
  static constexpr uint8_t kEndOfBlock = 64, kReadSingly = 65;
  Entry entries[1 << kBits];

  void build(const Code& code);
};

class HuffmanDecoder {
 public:
  // Call after jpeg_start_decompress. The MCU columns outside of first to last are only passed
  // over. False if the file is not one baseline scan.
  bool start(jpeg_decompress_struct& info, unsigned first, unsigned last, bool simd);

  // Fills the next MCU's blocks, which hold zeros, or passes over it if there are none.
  // False if libjpeg-turbo must decode the file instead.
  bool decode_mcu(const jpeg_decompress_struct& info, JBLOCKROW* blocks);

 private:
  void unstuff(const uint8_t* data, size_t size);
  bool next_interval();
  template <bool kStores>
  bool read_mcu(JBLOCKROW* blocks);

  struct Block {
    const Code *dc, *ac;
    const PairTable* pairs;
    int component;
  };
  Code dc_[NUM_HUFF_TBLS], ac_[NUM_HUFF_TBLS];
  PairTable pairs_[NUM_HUFF_TBLS];
  std::vector<Block> blocks_;
  int predictors_[MAX_COMPS_IN_SCAN];

  Scratch scratch_;
  const uint8_t* data_;       // the scan, without stuffed bytes and restart markers
  std::vector<size_t> ends_;  // of each restart interval, in bits
  size_t position_, interval_;
  unsigned mcus_in_interval_, row_, column_, first_column_, last_column_, rows_per_imcu_;
  bool simd_;
};

}  // namespace feedline::vision
