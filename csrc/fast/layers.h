// A layer's keys and values as one `fast` stream, as kvdelta/kernels/packed_layers.py specifies. Each part's checksum is
// taken while its elements are in the core's cache.

void add_sums(const PackedLayer& layer, int which) {
  const Part& part = layer.parts[which];
  sum_part({part.elements, part.format.bytes, part.rows, layer.position}, 0, part.rows, layer.sums + 2 * which);
}

void pack_layers(const FastTables& tables, PackedLayer* layers, Index count, int threads) {
  Index largest = 0;
  for (Index i = 0; i < count; ++i) largest = most(largest, most(scratch_size(layers[i].parts[0]), scratch_size(layers[i].parts[1])));
  share(count, threads, [&](Tasks& tasks) {
    Buffer<uint8_t> scratch(largest);
    for (Index task; tasks.take(task);) {
      PackedLayer& layer = layers[task];
      layer.size = PackedLayer::kOpening;
      for (int which = 0; which < 2; ++which) {
        Part& part = layer.parts[which];
        part.stream = layer.stream + layer.size;
        pack_part(tables, part, scratch), add_sums(layer, which);
        layer.size += part.size;
      }
      store(layer.stream, uint32_t(layer.parts[0].size));
    }
  });
}

bool unpack_layer(const FastTables& tables, PackedLayer& layer) {
  const Index left = layer.size - PackedLayer::kOpening, keys = left < 0 ? 0 : load_as<uint32_t>(layer.stream);
  if (keys > left) return false;
  for (int which = 0; which < 2; ++which) {
    Part& part = layer.parts[which];
    part.stream = layer.stream + PackedLayer::kOpening + which * keys, part.size = which ? left - keys : keys;
    RunningSums sums({part.elements, part.format.bytes, part.rows, layer.position});
    if (!unpack_part(tables, part, sums.can_advance() ? &sums : nullptr)) return false;
    sums.finish(layer.sums + 2 * which);
  }
  return true;
}

bool unpack_layers(const FastTables& tables, PackedLayer* layers, Index count, int threads) {
  std::atomic<bool> intact{true};
  share(count, threads, [&](Tasks& tasks) {
    for (Index task; tasks.take(task);)
      if (!unpack_layer(tables, layers[task])) intact = false;
  });
  return intact;
}
