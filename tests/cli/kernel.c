/* DirectML's operator and its gradient, as a port might have them, with one optional fault.
 *
 * Usage: kernel FAULT < cases. Each line of the input has a case's folder, whether it is FLOAT16,
 * the number of inputs, CrossChannel, LocalSize, Alpha, Beta, Bias and the sizes. Then come the
 * length in bytes and the strides of each tensor. It reads the .bin files and writes output.bin.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { long bytes, strides[4]; void *data; } Tensor;

static const char *fault;
static int half, inputs, across, size, sizes[4];
static float alpha, beta, bias;
static Tensor x, g, y;

static int has(const char *name) { return strstr(fault, name) != NULL; }

static long offset(const Tensor *t, const int *at) {
    long sum = 0;
    for (int axis = 0; axis < 4; axis++) sum += at[axis] * t->strides[axis];
    return sum;
}

static double load(const Tensor *t, const int *at) {
    return half ? ((_Float16 *)t->data)[offset(t, at)] : ((float *)t->data)[offset(t, at)];
}

/* Sums `term` over the window round `at`, and counts the elements. */
static double window(double (*term)(const int *), const int *at, int mirrored, int *count) {
    int behind = (size - 1) / 2, ahead = size / 2, low[4], high[4], i[4] = {at[0]};
    if (has("behind") != mirrored) behind = size / 2, ahead = (size - 1) / 2;
    if (has("radius")) behind = ahead = size;
    for (int axis = 1; axis < 4; axis++) {
        int summed = across == (axis == 1), tile = has("tiles") ? 32 : sizes[axis];
        int first = at[axis] / tile * tile, last = fmin(first + tile, sizes[axis]) - 1;
        low[axis] = fmax(at[axis] - summed * behind, first);
        high[axis] = fmin(at[axis] + summed * ahead, last);
    }
    double sum = *count = 0;
    for (i[1] = low[1]; i[1] <= high[1]; i[1]++)
        for (i[2] = low[2]; i[2] <= high[2]; i[2]++)
            for (i[3] = low[3]; i[3] <= high[3]; i[3]++) sum += term(i), ++*count;
    return sum;
}

static double square(const int *at) {
    double value = load(&x, at) * load(&x, at);
    return half ? (has("half") ? (_Float16)value : value) : (has("float") ? (float)value : value);
}

static double denominator(const int *at, double *scale) {
    int count;
    double sum = window(square, at, 0, &count);
    *scale = alpha / (has("edges") ? count : has("undivided") ? 1 : size);
    if (has("area") && !across) *scale /= size;
    return bias + *scale * sum;
}

static double gradient_term(const int *at) {
    double scale, d = denominator(at, &scale);
    return scale * load(&g, at) * load(&x, at) * pow(d, -beta - 1);
}

static double result(const int *at) {
    int count;
    double scale, power = pow(denominator(at, &scale), -beta);
    if (inputs == 1) return load(&x, at) * power;
    double neighbours = window(gradient_term, at, !has("unmirrored"), &count);
    return load(&g, at) * power - 2 * beta * load(&x, at) * neighbours;
}

static void describe(Tensor *t, int packed) {
    long *s = t->strides, n = sizes[0], c = sizes[1], h = sizes[2], w = sizes[3];
    if (scanf("%ld %ld %ld %ld %ld", &t->bytes, s, s + 1, s + 2, s + 3) != 5) exit(1);
    if (packed) memcpy(s, (long[]){c * h * w, h * w, w, 1}, sizeof t->strides);
    if (has("nhwc")) memcpy(s, (long[]){c * h * w, 1, w * c, c}, sizeof t->strides);
    if (packed || has("nhwc")) t->bytes = n * c * h * w * (half ? 2 : 4);
    free(t->data);
    t->data = calloc(t->bytes, 1);
}

static void transfer(Tensor *t, const char *folder, const char *name) {
    char path[300];
    snprintf(path, sizeof path, "%s/%s.bin", folder, name);
    FILE *file = fopen(path, t == &y ? "wb" : "rb");
    if (!file) exit(1);
    if (!(t == &y ? fwrite(t->data, t->bytes, 1, file) : fread(t->data, t->bytes, 1, file))) exit(1);
    fclose(file);
}

int main(int argc, char **argv) {
    char folder[200];
    int at[4];
    fault = argc > 1 ? argv[1] : "";
    while (scanf("%199s %d %d %d %d %f %f %f %d %d %d %d", folder, &half, &inputs, &across, &size,
                 &alpha, &beta, &bias, sizes, sizes + 1, sizes + 2, sizes + 3) == 12) {
        describe(&x, has("packed-in"));
        transfer(&x, folder, "input");
        if (inputs == 2) describe(&g, has("packed-in")), transfer(&g, folder, "input_gradient");
        describe(&y, has("packed-out"));
        for (at[0] = 0; at[0] < (has("one-image") ? 1 : sizes[0]); at[0]++)
            for (at[1] = 0; at[1] < sizes[1]; at[1]++)
                for (at[2] = 0; at[2] < sizes[2]; at[2]++)
                    for (at[3] = 0; at[3] < sizes[3]; at[3]++) {
                        if (half) ((_Float16 *)y.data)[offset(&y, at)] = result(at);
                        else ((float *)y.data)[offset(&y, at)] = result(at);
                    }
        transfer(&y, folder, "output");
    }
    return 0;
}
