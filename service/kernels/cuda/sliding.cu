// A window over any of the last three axes of an (outer, depth, height, width) tensor, at any
// alignment. A thread takes one (height, width) position and slides through the depth, ROWS at a
// time. It sums over the depth in registers, and over the other two axes through shared memory.
// A block holds one or more tiles of positions. Tiles overlap by the window's halo, and threads in
// the halo only supply sums to their neighbours. The gradient's terms are summed in the same way,
// so they need no scratch memory.

constexpr int DEPTH_BEHIND = OVER_DEPTH ? BEHIND : 0, DEPTH_AHEAD = OVER_DEPTH ? AHEAD : 0;
constexpr int DEPTH_HALO = DEPTH_BEHIND + DEPTH_AHEAD;
// A gradient is finished once the terms of this many later rows are known.
constexpr int LAG = GRADIENT ? DEPTH_BEHIND : 0;

// How an axis is cut up: tile i covers `extent` elements from i * pitch on.
struct Tiling {
    SmallDivisor tiles, extent;
    int length, pitch;
};

// A thread's place on the height or the width.
struct Position {
    int at;
    int before, after;  // its neighbours within the tile and the tensor
    bool writes;

    DEVICE Position(const Tiling& axis, int tile, int lane, bool windowed) : before(lane) {
        const int remaining = axis.length - 1 - (tile * axis.pitch + lane);
        at = axis.length - 1 - max(remaining, 0);
        after = min(axis.extent.value - 1 - lane, remaining);
        const bool whole = (before >= X_BEFORE || tile == 0) && (after >= X_AFTER || tile == axis.tiles.value - 1);
        writes = remaining >= 0 && (whole || !windowed);
    }
};

// Adds up the values of threads `step` apart. Its two buffers take turns, which saves a barrier.
struct Exchange {
    float4 (*buffers)[ROWS / 4][THREADS];
    int turn;

    template <int BEFORE, int AFTER> DEVICE void sum(float* sums, const Position& position, int step) {
        const int lane = threadIdx.x;
        turn ^= 1;
        UNROLL for (int i = 0; i < ROWS; i += 4)
            buffers[turn][i / 4][lane] = make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
        __syncthreads();
        UNROLL for (int k = -BEFORE; k <= AFTER; ++k) {
            if (k == 0 || (k < 0 ? -k > position.before : k > position.after)) continue;
            UNROLL for (int i = 0; i < ROWS; i += 4) {
                const float4 four = buffers[turn][i / 4][lane + k * step];
                sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
            }
        }
    }
};

// values[i] is row `row + i` of a column, or 0 beyond its ends.
template <int COUNT>
DEVICE void load_column(Loaded* values, const Element* column, int row_bytes, int row, int rows) {
    column = advance(column, row, row_bytes);
    if (row >= 0 && row + COUNT <= rows) {
        UNROLL for (int i = 0; i < COUNT; ++i) values[i] = fetch(advance(column, i, row_bytes));
    } else {
        UNROLL for (int i = 0; i < COUNT; ++i)
            values[i] = (unsigned)(row + i) < (unsigned)rows ? fetch(advance(column, i, row_bytes)) : 0;
    }
}

// Writes values[first] to values[last - 1], as far as there are any, to rows `row + first` and on.
DEVICE void store_column(const float* values, Element* column, int row_bytes, int row, int first, int last) {
    column = advance(column, row, row_bytes);
    if (first <= 0 && last >= ROWS) {
        UNROLL for (int i = 0; i < ROWS; ++i) *advance(column, i, row_bytes) = narrow(values[i]);
    } else if (last > 0) {
        UNROLL for (int i = 0; i < ROWS; ++i)
            if (i >= first && i < last) *advance(column, i, row_bytes) = narrow(values[i]);
    }
}

// Moves the last COUNT values of one step to the front for the next.
template <int COUNT> DEVICE void carry(float* values) {
    UNROLL for (int i = 0; i < COUNT; ++i) values[i] = values[ROWS + i];
}

// Positions from `last_plane` on have one row fewer. The last plane may thus be incomplete, which
// lets the host fold a flat tensor into planes of any size.
extern "C" __global__ void __launch_bounds__(THREADS)
sliding(const Element* __restrict__ x, const Element* __restrict__ g, Element* __restrict__ y,
        Coefficients c, Region region, Tiling depth, Tiling height, Tiling width, int outer,
        int block_tiles, int last_plane) {
    __shared__ float4 buffers[2][ROWS / 4][THREADS];
    Exchange exchange = {buffers, 0};

    int lane_x, lane_y, tile_x, tile_y, tile_z;
    const int tile = height.extent.divide(width.extent.divide(threadIdx.x, lane_x), lane_y);
    const int image = depth.tiles.divide(
        height.tiles.divide(width.tiles.divide(blockIdx.x * block_tiles + tile, tile_x), tile_y), tile_z);
    Position across(width, tile_x, lane_x, OVER_WIDTH), down(height, tile_y, lane_y, OVER_HEIGHT);
    const bool idle = tile >= block_tiles || image >= outer;
    if (idle) across.after = down.after = 0;

    const int stride = height.length * width.length, pixel = down.at * width.length + across.at;
    const Index origin = (Index)image * depth.length * stride + pixel;
    const int row_bytes = stride * sizeof(Element);
    const int rows = idle ? 0 : depth.length - (pixel >= last_plane);
    const int start = tile_z * depth.pitch, end = start + depth.extent.value;
    // A gradient's tiles overlap in depth too, by the halo rounded up to an even number.
    const int first = GRADIENT && tile_z ? start + DEPTH_AHEAD + DEPTH_HALO % 2 : start;
    const int last = across.writes && down.writes ? min(end - LAG, rows) : -LAG;

    // Each array starts before the step: xs by DEPTH_BEHIND rows, leads by LAG rows, and terms by
    // DEPTH_HALO rows.
    float xs[DEPTH_HALO + ROWS], leads[LAG + ROWS] = {}, terms[DEPTH_HALO + ROWS] = {};
    Loaded next_x[ROWS + DEPTH_HALO], next_g[ROWS];
    load_column<DEPTH_HALO>(next_x + ROWS, x + origin, row_bytes, start - DEPTH_BEHIND, rows);
    const auto load_step = [&](int row) {
        load_column<ROWS>(next_x, x + origin, row_bytes, row + DEPTH_AHEAD, rows);
        if (GRADIENT) load_column<ROWS>(next_g, g + origin, row_bytes, row, rows);
    };
    load_step(start);
    UNROLL for (int i = 0; i < DEPTH_HALO; ++i) xs[i] = widen(next_x[ROWS + i]);

    bool in_range = true;
    NO_UNROLL for (int done = 0; done < depth.extent.value; done += ROWS) {
        const int row = start + done;
        float gs[ROWS], sums[ROWS], ys[ROWS];
        UNROLL for (int i = 0; i < ROWS; ++i) {
            xs[DEPTH_HALO + i] = widen(next_x[i]);
            if (GRADIENT) gs[i] = widen(next_g[i]);
        }
        if (row + ROWS < end) load_step(row + ROWS);  // in flight while this step computes
        window_sums<ROWS, true, DEPTH_HALO>(xs, sums);
        if (OVER_WIDTH) exchange.sum<BEHIND, AHEAD>(sums, across, 1);
        if (OVER_HEIGHT) exchange.sum<BEHIND, AHEAD>(sums, down, width.extent.value);
        if (GRADIENT) {
            gradient_terms<ROWS>(xs + DEPTH_BEHIND, gs, sums, leads + LAG, terms + DEPTH_HALO, c);
            window_sums<ROWS, false, DEPTH_HALO>(terms, sums);
            if (OVER_WIDTH) exchange.sum<AHEAD, BEHIND>(sums, across, 1);
            if (OVER_HEIGHT) exchange.sum<AHEAD, BEHIND>(sums, down, width.extent.value);
            in_range &= gradient_results<ROWS>(xs, leads, sums, ys, last + LAG - row, c);
            carry<LAG>(leads), carry<DEPTH_HALO>(terms);
        } else {
            in_range &= normalise<ROWS>(xs + DEPTH_BEHIND, sums, ys, last - row, c);
        }
        store_column(ys, y + origin, row_bytes, row - LAG, first + LAG - row, last + LAG - row);
        carry<DEPTH_HALO>(xs);
    }
    if (in_range) return;
    NO_UNROLL for (int row = first; row < last; ++row) {
        const Index index = origin + (Index)row * stride;
        redo(y[index], x, g, index, c, region);
    }
}
