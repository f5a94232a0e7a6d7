/* DirectML's operator and its gradient, as a port might have them.
 *
 * It is right as it stands. PLANT marks the places where planted_faults.py can add a statement.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#ifndef PLANT
#define PLANT(place)
#endif

enum { X, G, Y };

static int gradient, half, across;
static long N, C, H, W, sizes[4], strides[3][4], size;
static double alpha, beta, bias;

static long offset(int tensor, const long *at) {
    const long *s = strides[tensor];
    long index = at[0] * s[0] + at[1] * s[1] + at[2] * s[2] + at[3] * s[3];
    PLANT(OFFSET)
    return index;
}

static double load(const void *data, long index) {
    double value = half ? ((const _Float16 *)data)[index] : ((const float *)data)[index];
    PLANT(LOAD)
    return value;
}

static long packed(const long *at) { return ((at[0] * C + at[1]) * H + at[2]) * W + at[3]; }

/* Sums the packed `values` over the window round `at`, and counts them. */
static double window(const double *values, const long *at, int mirrored, long *count) {
    long lows[4], highs[4], i[4] = {at[0]};
    for (int axis = 1; axis < 4; axis++) {
        long centre = at[axis], length = sizes[axis];
        long behind = (size - !mirrored) / 2, ahead = (size - mirrored) / 2;
        int summed = across == (axis == 1);
        PLANT(REACH)
        long low = centre < behind ? 0 : centre - behind;
        long high = centre + ahead < length ? centre + ahead : length - 1;
        PLANT(BOUNDS)
        lows[axis] = summed ? low : centre, highs[axis] = summed ? high : centre;
    }
    double sum = *count = 0;
    for (i[1] = lows[1]; i[1] <= highs[1]; i[1]++)
        for (i[2] = lows[2]; i[2] <= highs[2]; i[2]++)
            for (i[3] = lows[3]; i[3] <= highs[3]; i[3]++) {
                double term = values[(packed(i) + N * C * H * W * size) % (N * C * H * W)];
                PLANT(TERM)
                sum += term, ++*count;
            }
    PLANT(SUM)
    return sum;
}

#define FOR_EACH_ELEMENT                                                                         \
    for (long n = 0, flat = 0; n < N; n++)                                                       \
        for (long c = 0; c < C; c++)                                                             \
            for (long h = 0; h < H; h++)                                                         \
                for (long w = 0; w < W; w++, flat++)

void lrn(int is_gradient, int is_half, const long *shape, const long *all_strides,
         int cross_channel, long local_size, float given_alpha, float given_beta, float given_bias,
         const void *input, const void *input_gradient, void *output) {
    gradient = is_gradient, half = is_half, across = cross_channel, size = local_size;
    alpha = given_alpha, beta = given_beta, bias = given_bias;
    N = shape[0], C = shape[1], H = shape[2], W = shape[3];
    memcpy(sizes, shape, sizeof sizes);
    memcpy(strides, all_strides, sizeof strides);
    long total = N * C * H * W, count;
    PLANT(SETUP)
    double *squares = malloc(3 * total * sizeof *squares);
    double *powers = squares + total, *terms = powers + total;

    FOR_EACH_ELEMENT {
        double x = load(input, offset(X, (long[]){n, c, h, w})), square = x * x;
        PLANT(SQUARE)
        squares[flat] = square;
    }
    FOR_EACH_ELEMENT {
        long at[] = {n, c, h, w};
        double sum = window(squares, at, 0, &count), scale = alpha / size;
        PLANT(SCALE)
        double d = bias + scale * sum, power = pow(d, -beta);
        PLANT(POWER)
        powers[flat] = power;
        if (!gradient) continue;
        double x = load(input, offset(X, at)), g = load(input_gradient, offset(G, at));
        double term = scale * g * x * power / d;
        PLANT(GRADIENT_TERM)
        terms[flat] = term;
    }
    FOR_EACH_ELEMENT {
        long at[] = {n, c, h, w}, pixel = h * W + w, index = offset(Y, at);
        double x = load(input, offset(X, at)), result = x * powers[flat];
        if (gradient) {
            double g = load(input_gradient, offset(G, at)), direct = g * powers[flat];
            double neighbours = 2 * beta * x * window(terms, at, 1, &count);
            PLANT(GRADIENT)
            result = direct - neighbours;
        }
        PLANT(STORE)
        if (half) ((_Float16 *)output)[index] = result;
        else ((float *)output)[index] = result;
    }
    free(squares);
}
