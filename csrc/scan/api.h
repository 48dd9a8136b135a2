// The arguments of the scan kernel. kvdelta/kernels/scan.py describes them, and api.h includes this file.

constexpr int kClasses = 6, kSources = 5;
constexpr int kScanTables = 40, kScanSymbols = 64, kScanSlotBits = 11;

struct ScanTables {
  // [table, symbol]: its first slot, and from bit 16 how many it has, both of 2^kSlotBits. A symbol that has no slots
  // gets the escape's entry.
  int32_t by_symbol[kScanTables * kScanSymbols];
  // [table, slot]: the symbol that owns the slot. Bits 0 to 10 are its first slot, bits 12 to 23 how many it has, and the
  // top byte is its number, with a sign.
  int32_t by_slot[kScanTables << kScanSlotBits];
};

// One chunk's coded numbers. Writing fills the buffer from its end, and then sets `stream` and `size` to what it used.
struct ScanPart {
  uint8_t* stream;
  Index size, rows, used;
};

struct Match { int32_t token, kind, rank; };

struct Scan {
  const ScanTables& tables;
  const float* gains;
  const int32_t* sizes;
  const Match* matches;
  const float* steps;
  Rows<float> rows, means;
  ScanPart* parts;
  Index read, written;  // How many of the parts are read, and how many after those are written.
};
