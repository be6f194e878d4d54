"""The table of elementwise operations, as C++ expressions of their operands. The functions are those of vectors.h."""

# These work on whole vectors of floats, and on single numbers of any type.
ARITHMETIC = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "abs": "absolute({0})",
    "maximum": "Largest::of({0}, {1})",
    "minimum": "Smallest::of({0}, {1})",
    "sqrt": "square_root({0})",
    "exp": "exponential({0})",
    "expm1": "exponential_minus_one({0})",
    "log": "logarithm({0})",
    "log1p": "logarithm_of_one_plus({0})",
    "tanh": "hyperbolic_tangent({0})",
    "erf": "error_function({0})",
    "sigmoid": "1 / (1 + exponential(-{0}))",
    "relu": "{0} < 0 ? 0 : {0}",
    "elu": "{0} > 0 ? {0} : decay_minus_one({0})",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "sigmoid_backward": "{0} * {1} * (1 - {1})",
}

# These give booleans, from operands that are first brought to one type.
COMPARISONS = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
}

# These work on whole vectors of booleans.
LOGIC = {
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "inverse({0})",
    "where": "choose({0}, {1}, {2})",
}

# These are rare in a loss, so they take one number at a time, mostly through the C library.
ONE_AT_A_TIME = {
    **{name: f"__builtin_{name}({{0}})" for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atanh")},
    "atan2": "__builtin_atan2({0}, {1})",
    "pow": "power({0}, {1})",
    "fmod": "left_over({0}, {1})",
    "floor": "__builtin_floor({0})",
    "ceil": "__builtin_ceil({0})",
    "trunc": "__builtin_trunc({0})",
    "round": "__builtin_rint({0})",
    "floor_divide": "floored_quotient({0}, {1})",
}

FORMULAS = ARITHMETIC | COMPARISONS | LOGIC | ONE_AT_A_TIME
