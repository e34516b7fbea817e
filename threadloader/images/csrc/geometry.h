/* Turns a program into the steps for one image, and works out their sizes. */
#ifndef THREADLOADER_GEOMETRY_H
#define THREADLOADER_GEOMETRY_H

#include "image.h"

/* Operations and their arguments, mirrored by program.py. */
typedef enum {
    OP_CROP,         /* left, top, width, height */
    OP_PAD,          /* left, top, right, bottom, Border, 0xBBGGRR */
    OP_RESIZE,       /* width, height, Filter, PassOrder, then zeros or Pillow's `box` */
    OP_FLIP,         /* vertical */
    OP_TRANSPOSE,    /* none */
    OP_TABLE,        /* none; 3 x 256 levels follow the operation */
    OP_BRIGHTNESS,   /* factor */
    OP_SATURATION,   /* factor, then the weights of red, green and blue in grey, out of 65536 */
    OP_CONTRAST,     /* the same */
    OP_SHARPNESS,    /* factor */
    OP_HUE,          /* steps of an 8-bit hue */
    OP_SOLARIZE,     /* the least level to invert */
    OP_POSTERIZE,    /* the mask of the bits to keep */
    OP_AUTOCONTRAST, /* none */
    OP_EQUALIZE,     /* none */
    OP_BLUR,         /* radius, whether it is a Gaussian's and not a box's */
    OP_WARP,         /* the six numbers of Pillow's AFFINE, width, height, Filter, 0xBBGGRR */
    OP_GREY,         /* zero, then the weights */
    /* The rest are for plans. Drawing one gives a program, which has none of them. */
    OP_CENTER_CROP,  /* width, height */
    OP_RANDOM_CROP,  /* width, height, whether it draws as v2 does */
    OP_PAD_TO,       /* as OP_PAD, then the least width and height */
    OP_RESIZE_SHORT, /* short side or 0, limit of the long side or 0, Filter, PassOrder */
    OP_RANDOM_AREA,  /* least and most of the scale, the ratio, and the ratio's logarithm */
    OP_JITTER,       /* ColorJitter's four spans, each reversed if unused, then the weights */
    OP_CHANCE,       /* limit: passes over one operation if a roll is below it */
    OP_PICK,         /* count: passes over fewer operations than that, at random */
    OP_SKIP,         /* count: passes over that many operations */
    OP_COUNT,
} Opcode;

typedef enum { BORDER_CONSTANT, BORDER_EDGE, BORDER_REFLECT, BORDER_SYMMETRIC } Border;

/* Pillow's numbers, and then torch's nearest. */
typedef enum {
    FILTER_NEAREST,
    FILTER_LANCZOS,
    FILTER_BILINEAR,
    FILTER_BICUBIC,
    FILTER_BOX,
    FILTER_HAMMING,
    FILTER_MKS2013,
    FILTER_MKS2021,
    FILTER_NEAREST_FLOOR,
} Filter;

static inline bool is_nearest(Filter filter)
{
    return filter == FILTER_NEAREST || filter == FILTER_NEAREST_FLOOR;
}

/* Each pass of a resize rounds and clips, so their order shows in the pixels. Pillow changed it. */
typedef enum { ORDER_WIDTH_FIRST, ORDER_UNLESS_VERY_TALL, ORDER_BY_REDUCTION } PassOrder;
/* Added to a PassOrder: the weights have 16 bits, as in torch's uint8 resize and Pillow-SIMD. */
#define COARSE_WEIGHTS 4

#define MAX_OPS 64
#define OP_ARGUMENTS 11
#define TABLE_BYTES (3 * 256)
#define MAX_BLUR_RADIUS 1024

typedef struct {
    double code, argument[OP_ARGUMENTS];
} Op;

typedef struct {
    const Op *ops, *end;
} Program;

typedef enum {
    STEP_CROP,
    STEP_PAD,
    STEP_RESIZE_X,
    STEP_RESIZE_Y,
    STEP_FLIP_X,
    STEP_FLIP_Y,
    STEP_TRANSPOSE,
    STEP_EFFECT, /* any operation from OP_TABLE to OP_GREY */
} StepKind;

typedef struct {
    StepKind kind;
    int in_width, in_height, width, height;
    int x, y;      /* a crop's corner in its input, or the input's corner in a padded image */
    int mode;      /* a Border or a Filter */
    uint32_t fill; /* 0xBBGGRR */
    double offset, extent; /* the span of its input, in pixels, that a resize maps to its output */
    bool is_coarse;        /* a resize's weights */
    const Op *op;          /* of an effect */
} Step;

typedef struct {
    int width, height; /* of the result */
    int count;
    Step step[2 * MAX_OPS];
} Steps;

static inline bool is_side(double length) { return length >= 1 && length <= MAX_SIDE; }

/* Whether every argument is in range. Nothing else here checks. */
bool op_is_valid(const Op *op);
bool program_is_valid(Program program);

/* A bit for each opcode in a valid program. */
uint32_t opcodes_in(Program program);

Status resolve_steps(Steps *steps, Program program, int width, int height);

/* Rewrites the steps for a source decoded at 1/2, 1/4 or 1/8 of its size, where the first resize
   still reduces twofold after that. Returns the divisor, or 1. */
int reduce_steps(Steps *steps);

#endif
