/* The functions that generated code may call, in place of libm's. An export copies those that it needs, so blank lines
 * separate them and each comes after those that it calls. A NaN stays a NaN, as in torch. */

static float from_bits(int32_t bits) {
    union { int32_t bits; float value; } both;
    both.bits = bits;
    return both.value;
}

static int32_t to_bits(float value) {
    union { int32_t bits; float value; } both;
    both.value = value;
    return both.bits;
}

static float infinity(void) { return from_bits(0x7f800000); }

static float not_a_number(void) { return from_bits(0x7fc00000); }

static bool is_nan(float x) { return x != x; }

static float abs_f(float x) { return from_bits(to_bits(x) & 0x7fffffff); }

static bool all_finite(const float *values, int count) {
    for (int i = 0; i < count; i++)
        if (!(abs_f(values[i]) < infinity())) return false;
    return true;
}

static float maximum_f(float x, float y) { return x > y || is_nan(x) ? x : y; }

static float minimum_f(float x, float y) { return x < y || is_nan(x) ? x : y; }

static float relu_f(float x) { return x < 0.0f ? 0.0f : x; }

static float square_f(float x) { return x * x; }

/* From 2^23 on, every float is whole. */
static float trunc_f(float x) { return abs_f(x) < 8388608.0f ? (float)(int32_t)x : x; }

static float floor_f(float x) {
    const float whole = trunc_f(x);
    return whole > x ? whole - 1.0f : whole;
}

/* A tie goes to the even neighbour. */
static float round_f(float x) {
    const float whole = trunc_f(x), rest = abs_f(x - whole);
    if (rest > 0.5f || (rest == 0.5f && (int32_t)whole % 2 != 0)) return x < 0.0f ? whole - 1.0f : whole + 1.0f;
    return whole;
}

/* Long division in base 2, in which no subtraction rounds. */
static float fmod_f(float x, float y) {
    const float divisor = abs_f(y);
    float rest = abs_f(x), step = divisor;
    if (!(divisor > 0.0f && rest < infinity())) return not_a_number();
    if (rest < divisor) return x;
    while (step * 2.0f <= rest) step *= 2.0f;
    for (;; step *= 0.5f) {
        if (rest >= step) rest -= step;
        if (step <= divisor) return x < 0.0f ? -rest : rest;
    }
}

/* It has the divisor's sign. */
static float remainder_f(float x, float y) {
    const float rest = fmod_f(x, y);
    return rest != 0.0f && (rest < 0.0f) != (y < 0.0f) ? rest + y : rest;
}

/* Newton's method, from a guess with half the exponent. */
static float sqrt_f(float x) {
    if (!(x > 0.0f && x < infinity())) return x < 0.0f ? not_a_number() : x;
    const bool is_tiny = x < 0x1p-100f;
    if (is_tiny) x *= 0x1p48f;
    float root = from_bits(to_bits(x) / 2 + 0x1fc00000);
    for (int i = 0; i < 4; i++) root = 0.5f * (root + x / root);
    return is_tiny ? root * 0x1p-24f : root;
}

/* Taylor's series of e^x - 1, for x within 0.35 of 0. */
static float exp_series(float x) {
    return x + x * x * (0.5f + x * (1.0f / 6 + x * (1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720 + x / 5040)))));
}

/* For x = n ln 2 + r. 2^n is applied in halves, as it may be out of range when the result is not. */
static float exp_f(float x) {
    if (!(x > -104.0f && x < 89.0f)) return x < 0.0f ? 0.0f : x * infinity();
    const int32_t n = (int32_t)(x * 1.442695f + (x < 0.0f ? -0.5f : 0.5f)), half = n / 2;
    const float r = x - (float)n * 0.693359375f + (float)n * 2.1219444e-4f;
    return (1.0f + exp_series(r)) * from_bits((half + 127) << 23) * from_bits((n - half + 127) << 23);
}

static float expm1_f(float x) { return abs_f(x) < 0.35f ? exp_series(x) : exp_f(x) - 1.0f; }

static float tanh_f(float x) {
    const float grown = expm1_f(2.0f * minimum_f(x, 10.0f));
    return grown / (grown + 2.0f);
}

static float sigmoid_f(float x) { return 1.0f / (1.0f + exp_f(-x)); }

/* For x = 2^n m with m near 1, ln m is twice the inverse tanh of (m - 1) / (m + 1). */
static float log_f(float x) {
    if (!(x > 0.0f && x < infinity())) return x == 0.0f ? -infinity() : x < 0.0f ? not_a_number() : x;
    const bool is_tiny = x < 0x1p-100f;
    const int32_t bits = to_bits(is_tiny ? x * 0x1p48f : x), n = ((bits + 0x4afb0d) >> 23) - 127;
    const float m = from_bits(bits - n * 0x800000), s = (m - 1.0f) / (m + 1.0f), q = s * s;
    const float log_m = 2.0f * s * (1.0f + q * (1.0f / 3 + q * (1.0f / 5 + q * (1.0f / 7 + q / 9))));
    return (float)(is_tiny ? n - 48 : n) * 0.6931472f + log_m;
}

/* The quotient undoes the rounding of 1 + x. */
static float log1p_f(float x) {
    const float sum = 1.0f + x;
    return sum == 1.0f || x == infinity() ? x : log_f(sum) * (x / (sum - 1.0f));
}

static float pow_f(float x, float y) {
    if (y == 0.0f || x == 1.0f) return 1.0f;
    const bool is_whole = trunc_f(y) == y;
    if (x < 0.0f && !is_whole) return not_a_number();
    float size = 1.0f;
    if (is_whole && abs_f(y) <= 32.0f) {  /* So that powers of integers are exact. */
        for (int i = (int)abs_f(y); i > 0; i--) size *= x;
        return y < 0.0f ? 1.0f / size : size;
    }
    size = exp_f(y * log_f(abs_f(x)));
    return x < 0.0f && fmod_f(y, 2.0f) != 0.0f ? -size : size;
}

/* The sine of x plus some quarter turns. Pi / 2 is split in three, so that its multiples are nearly exact. */
static float wave(float x, int32_t quarters) {
    if (!(abs_f(x) < 8192.0f)) x = fmod_f(x, 6.2831855f);
    if (is_nan(x)) return x;
    const int32_t n = (int32_t)(x * 0.63661975f + (x < 0.0f ? -0.5f : 0.5f));
    const float r = x - (float)n * 1.5703125f - (float)n * 4.837513e-4f - (float)n * 7.54979e-8f, q = r * r;
    const uint32_t quadrant = (uint32_t)(n + quarters);
    const float value = quadrant & 1 ? 1.0f - q * (0.5f - q * (1.0f / 24 - q * (1.0f / 720 - q / 40320)))
                                     : r - r * q * (1.0f / 6 - q * (1.0f / 120 - q * (1.0f / 5040 - q / 362880)));
    return quadrant & 2 ? -value : value;
}

static float sin_f(float x) { return wave(x, 0); }

static float cos_f(float x) { return wave(x, 1); }

/* Gregory's series, once the angle is within pi / 8 of an axis or a diagonal. */
static float atan2_f(float y, float x) {
    const float low = minimum_f(abs_f(x), abs_f(y)), high = maximum_f(abs_f(x), abs_f(y));
    const float slope = high == 0.0f ? 0.0f : low == high ? 1.0f : low / high;
    const bool is_steep = slope > 0.41421357f;
    const float t = is_steep ? (slope - 1.0f) / (slope + 1.0f) : slope;
    float angle = 0.0f;
    for (int odd = 17; odd > 0; odd -= 2) angle = 1.0f / (float)odd - t * t * angle;
    angle = t * angle + (is_steep ? 0.7853982f : 0.0f);
    if (abs_f(y) > abs_f(x)) angle = 1.5707964f - angle;
    if (to_bits(x) < 0) angle = 3.1415927f - angle;
    return to_bits(y) < 0 ? -angle : angle;
}

/* The series whose terms all have one sign, so that none cancels another. */
static float erf_f(float x) {
    if (!(abs_f(x) < 3.9f)) return maximum_f(minimum_f(x, 1.0f), -1.0f);
    float total = x, term = x;
    for (int odd = 3; abs_f(term) > 1e-8f * abs_f(total); odd += 2) total += term *= 2.0f * x * x / (float)odd;
    return 1.1283792f * exp_f(-x * x) * total;
}

/* The layer's weights are [outputs][inputs]. */
static void apply_layer(const struct layer *layer, int rows, const float *in, float *out) {
    for (; rows > 0; rows--, in += layer->inputs) {
        const weight_t *weight = layer->weights;
        for (int i = 0; i < layer->outputs; i++) {
            float total = 0.0f;
            for (int j = 0; j < layer->inputs; j++) total += (float)*weight++ * in[j];
            *out++ = SCALED(total, layer, i) + (layer->biases ? layer->biases[i] : 0.0f);
        }
    }
}

/* `out` gets a row for each step. The row after those is the cell, which the caller has filled. */
static void apply_lstm(const struct layer *from_input, const struct layer *from_hidden, int steps, const float *in,
                       const float *hidden, float *gates, float *out) {
    const int width = from_hidden->inputs;
    float *const cell = out + steps * width;
    for (; steps > 0; steps--, in += from_input->inputs, hidden = out, out += width) {
        apply_layer(from_input, 1, in, gates);
        apply_layer(from_hidden, 1, hidden, gates + 4 * width);
        for (int i = 0; i < 4 * width; i++) gates[i] += gates[4 * width + i];
        for (int i = 0; i < width; i++) {
            cell[i] = sigmoid_f(gates[width + i]) * cell[i] + sigmoid_f(gates[i]) * tanh_f(gates[2 * width + i]);
            out[i] = sigmoid_f(gates[3 * width + i]) * tanh_f(cell[i]);
        }
    }
}
