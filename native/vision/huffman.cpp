#include "huffman.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "simd.h"

namespace feedline::vision {
namespace {

constexpr int kLast = DCTSIZE2 - 1;
constexpr int kMostDcBits = 11, kMostAcBits = 10;  // in files of 8 bits a sample
constexpr int kSixteenZeros = 0xF0;
// The position is checked after each MCU, so there is room for a whole one past the end.
constexpr size_t kPadding = D_MAX_BLOCKS_IN_MCU * DCTSIZE2 * 4 + 16;

// Where each coefficient of the zigzag order lies in its block.
struct Zigzag {
  uint8_t places[DCTSIZE2]{};

  constexpr Zigzag() {
    int k = 0;
    for (int diagonal = 0; diagonal < 2 * DCTSIZE - 1; ++diagonal)
      for (int i = 0; i <= diagonal; ++i) {
        const int row = diagonal % 2 ? i : diagonal - i, column = diagonal - row;
        if (row < DCTSIZE && column < DCTSIZE) places[k++] = uint8_t(row * DCTSIZE + column);
      }
  }
};
constexpr Zigzag kZigzag;

// The next bits of the scan, at the top of a word.
class BitReader {
 public:
  BitReader(const uint8_t* data, size_t position) : next_(data + position / 8) {
    refill();
    drop(position % 8);
  }

  uint64_t bits() const { return bits_; }
  void drop(unsigned count) { bits_ <<= count, count_ -= count; }
  size_t position(const uint8_t* data) const { return (next_ - data) * 8 - count_; }

  // Leaves at least 56 bits, without a branch.
  void refill() {
    const auto byte = [this](int index) { return uint64_t{next_[index]} << (56 - 8 * index); };
    bits_ |=
        (byte(0) | byte(1) | byte(2) | byte(3) | byte(4) | byte(5) | byte(6) | byte(7)) >> count_;
    next_ += (63 - count_) / 8;
    count_ |= 56;
  }

 private:
  const uint8_t* next_;
  uint64_t bits_ = 0;
  unsigned count_ = 0;
};

// The value in the bits under `mask`. Those that begin with 0 are negative.
inline int signed_value(uint64_t bits, int mask) {
  const int positive = static_cast<int>(bits) & mask, negative = positive - mask;
  return positive + negative > 0 ? positive : negative;
}

inline int take_value(BitReader& reader, int code_length, int size) {
  const int value = signed_value(reader.bits() >> (64 - code_length - size), (1 << size) - 1);
  reader.drop(code_length + size);
  return value;
}

inline bool ends_block(int symbol) { return symbol % 16 == 0 && symbol != kSixteenZeros; }

template <bool kStores>
inline bool read_ac(BitReader& reader, const PairTable& pairs, const Code& code, JCOEF* block) {
  const auto store = [block](int k, int value) {
    if constexpr (kStores) block[kZigzag.places[k]] = static_cast<JCOEF>(value);
  };
  for (int k = 0;;) {  // k is the latest coefficient
    // Looking up before the refill keeps the refill off the critical path.
    const PairTable::Entry& entry = pairs.entries[reader.bits() >> (64 - PairTable::kBits)];
    reader.refill();
    const uint64_t bits = reader.bits();
    const int first = k + entry.first_advance, last = k + entry.advance;
    // The entry is read before any store, which the compiler would have to assume changes it.
    const unsigned taken = entry.bits;
    const int first_value = signed_value(bits >> entry.first_shift, entry.first_mask);
    if (last <= kLast) {
      const int last_value = signed_value(bits >> (-taken & 63), entry.last_mask);
      reader.drop(taken);
      store(first, first_value), store(k = last, last_value);
    } else if (entry.advance == PairTable::kEndOfBlock && first < kLast) {
      reader.drop(taken);
      store(first, first_value);
      return true;
    } else if (k == kLast) {  // A full block has no end code.
      return true;
    } else {
      const Code::Symbol symbol = code.find(bits);
      const int size = symbol.value % 16;
      if (!symbol.length || size > kMostAcBits) return false;
      const int value = take_value(reader, symbol.length, size);
      if (ends_block(symbol.value)) return true;
      if ((k += symbol.value / 16 + 1) > kLast) return false;
      store(k, value);
    }
  }
}

}  // namespace

// libjpeg-turbo has checked the table by now.
void Code::build(const JHUFF_TBL& table) {
  std::memcpy(values, table.huffval, sizeof values);
  std::fill(std::begin(short_codes), std::end(short_codes), Symbol{0, 0});
  for (int length = 1, code = 0, index = 0; length <= 16; ++length, code *= 2) {
    offset[length] = index - code;
    for (int i = 0; i < table.bits[length]; ++i, ++code, ++index)
      if (const int spare = kBits - length; spare >= 0)
        std::fill_n(short_codes + (code << spare), 1 << spare,
                    Symbol{uint8_t(length), values[index]});
    limit[length] = code << (16 - length);
  }
}

inline Code::Symbol Code::find(uint64_t bits) const {
  if (const Symbol symbol = short_codes[bits >> (64 - kBits)]; symbol.length) return symbol;
  for (int length = kBits + 1; length <= 16; ++length)
    if (bits >> 48 < limit[length])
      return {uint8_t(length), values[static_cast<int>(bits >> (64 - length)) + offset[length]]};
  return {0, 0};
}

void PairTable::build(const Code& code) {
  const auto fits = [](Code::Symbol symbol, int room) {
    return symbol.length && symbol.length <= room && symbol.value % 16 <= kMostAcBits;
  };
  for (uint64_t index = 0, end; index < std::size(entries); index = end) {
    const uint64_t bits = index << (64 - kBits);
    Entry entry{0, kReadSingly, 0, 0, 0, 0};
    int known = kBits;  // how many bits of the index decide this entry
    if (const Code::Symbol first = code.find(bits); fits(first, kBits)) {
      const uint8_t taken = first.length + first.value % 16, advance = first.value / 16 + 1;
      const uint16_t mask = (1 << first.value % 16) - 1;
      entry = {taken, advance, advance, uint8_t(64 - taken), mask, mask};
      if (ends_block(first.value)) {
        entry.advance = kEndOfBlock, known = taken;
      } else if (const Code::Symbol last = code.find(bits << taken); fits(last, kBits - taken)) {
        entry.bits += last.length + last.value % 16;
        entry.advance = ends_block(last.value) ? kEndOfBlock : advance + last.value / 16 + 1;
        entry.last_mask = (1 << last.value % 16) - 1;
        known = taken + last.length;
      }
    }
    end = index + (1 << (kBits - known));
    std::fill(entries + index, entries + end, entry);
  }
}

bool HuffmanDecoder::start(jpeg_decompress_struct& info, unsigned first, unsigned last, bool simd) {
  if (info.progressive_mode || info.arith_code || jpeg_has_multiple_scans(&info) ||
      info.data_precision != 8 || info.Ss != 0 || info.Se != kLast)
    return false;
  bool has_dc[NUM_HUFF_TBLS]{}, has_ac[NUM_HUFF_TBLS]{};
  blocks_.clear();
  for (int block = 0; block < info.blocks_in_MCU; ++block) {
    const int component = info.MCU_membership[block];
    const int dc = info.cur_comp_info[component]->dc_tbl_no;
    const int ac = info.cur_comp_info[component]->ac_tbl_no;
    if (!std::exchange(has_dc[dc], true)) dc_[dc].build(*info.dc_huff_tbl_ptrs[dc]);
    if (!std::exchange(has_ac[ac], true)) {
      ac_[ac].build(*info.ac_huff_tbl_ptrs[ac]);
      pairs_[ac].build(ac_[ac]);
    }
    blocks_.push_back({&dc_[dc], &ac_[ac], &pairs_[ac], component});
  }
  unstuff(info.src->next_input_byte, info.src->bytes_in_buffer);
  std::fill(std::begin(predictors_), std::end(predictors_), 0);
  position_ = interval_ = mcus_in_interval_ = row_ = column_ = 0;
  first_column_ = first, last_column_ = last, simd_ = simd;
  rows_per_imcu_ = info.comps_in_scan == 1 ? info.cur_comp_info[0]->v_samp_factor : 1;
  return true;
}

// Copies the scan up to the first marker that is not the next restart.
void HuffmanDecoder::unstuff(const uint8_t* data, size_t size) {
  uint8_t* out = scratch_.reserve(size + kPadding);
  data_ = out;
  ends_.clear();
  for (const uint8_t* const end = data + size; data < end;) {
    const auto* found = static_cast<const uint8_t*>(std::memchr(data, 0xFF, end - data));
    if (!found || found + 1 == end) break;
    out = std::copy(data, found, out);
    data = found + 2;
    if (found[1] == 0)
      *out++ = 0xFF;
    else if (found[1] == JPEG_RST0 + ends_.size() % 8)
      ends_.push_back(8 * (out - data_));
    else
      break;
  }
  ends_.push_back(8 * (out - data_));
  std::memset(out, 0, kPadding);
}

bool HuffmanDecoder::next_interval() {
  if (ends_[interval_] - position_ >= 8 || interval_ + 1 == ends_.size()) return false;
  position_ = ends_[interval_++], mcus_in_interval_ = 0;
  std::fill(std::begin(predictors_), std::end(predictors_), 0);
  return true;
}

template <bool kStores>
inline bool HuffmanDecoder::read_mcu(JBLOCKROW* blocks) {
  BitReader reader(data_, position_);
  for (const Block& each : blocks_) {
    reader.refill();
    const Code::Symbol symbol = each.dc->find(reader.bits());
    if (!symbol.length || symbol.value > kMostDcBits) return false;
    const int dc = predictors_[each.component] += take_value(reader, symbol.length, symbol.value);
    if (dc != static_cast<JCOEF>(dc)) return false;
    JCOEF* block = nullptr;
    if constexpr (kStores) block = **blocks++, block[0] = static_cast<JCOEF>(dc);
    if (!read_ac<kStores>(reader, *each.pairs, *each.ac, block)) return false;
  }
  position_ = reader.position(data_);
  return position_ <= ends_[interval_];
}

bool HuffmanDecoder::decode_mcu(const jpeg_decompress_struct& info, JBLOCKROW* blocks) {
  // A library that asks for MCUs in another order than this counts them is left to itself.
  if (column_ == 0 && row_ / rows_per_imcu_ != info.input_iMCU_row) return false;
  if (info.restart_interval && mcus_in_interval_ == info.restart_interval && !next_interval())
    return false;
  const bool is_wanted = blocks && column_ >= first_column_ && column_ <= last_column_;
  ++mcus_in_interval_;
  if (++column_ == info.MCUs_per_row) column_ = 0, ++row_;
  if (is_wanted) return vectorised(simd_, [this, blocks] { return read_mcu<true>(blocks); });
  return vectorised(simd_, [this] { return read_mcu<false>(nullptr); });
}

}  // namespace feedline::vision
