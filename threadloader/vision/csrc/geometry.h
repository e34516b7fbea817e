/* Turns a program into the steps for one image: draws the parameters and works out the sizes. */
#ifndef THREADLOADER_GEOMETRY_H
#define THREADLOADER_GEOMETRY_H

#include "image.h"

/* Operations and their arguments, mirrored by operations.py. */
typedef enum {
    OP_CROP,         /* left, top, width, height */
    OP_PAD,          /* left, top, right, bottom, least width, least height, Border, 0xBBGGRR */
    OP_RESIZE,       /* width, height, Filter, PassOrder */
    OP_FLIP,         /* vertical, probability */
    OP_TRANSPOSE,    /* none */
    OP_CENTER_CROP,  /* width, height */
    OP_RANDOM_CROP,  /* width, height */
    OP_RESIZE_SHORT, /* short side or 0, limit of the long side or 0, Filter, PassOrder */
    OP_RANDOM_AREA,  /* least and most scale, least and most ratio */
    OP_COUNT,
} Opcode;

typedef enum { BORDER_CONSTANT, BORDER_EDGE, BORDER_REFLECT, BORDER_SYMMETRIC } Border;
typedef enum { FILTER_NEAREST, FILTER_NEAREST_FLOOR, FILTER_BILINEAR, FILTER_BICUBIC } Filter;

/* Each pass of a resize rounds and clips, so their order shows in the pixels. Pillow changed it. */
typedef enum { ORDER_WIDTH_FIRST, ORDER_UNLESS_VERY_TALL, ORDER_BY_REDUCTION } PassOrder;

#define MAX_OPS 32
#define OP_ARGUMENTS 8

typedef struct {
    double code, argument[OP_ARGUMENTS];
} Op;

typedef enum {
    STEP_CROP,
    STEP_PAD,
    STEP_RESIZE_X,
    STEP_RESIZE_Y,
    STEP_FLIP_X,
    STEP_FLIP_Y,
    STEP_TRANSPOSE,
} StepKind;

/* The fractions of a pixel at either end of an axis that lie outside the picture. */
typedef struct {
    double before, after;
} Overhang;

typedef struct {
    StepKind kind;
    int in_width, in_height, width, height;
    int x, y;      /* a crop's corner in its input, or the input's corner in a padded image */
    int mode;      /* a Border or a Filter */
    uint32_t fill; /* 0xBBGGRR */
    Overhang overhang; /* of a resize's input; only a reduced decode has any */
} Step;

typedef struct {
    int width, height; /* of the result */
    int count;
    Step step[2 * MAX_OPS];
} Steps;

/* Whether every argument is in range. Nothing else here checks. */
bool program_is_valid(const Op *ops, size_t count);

/* The draws depend on `key` and `position` alone. */
Status resolve_steps(Steps *steps, const Op *ops, int count, int width, int height, uint64_t key,
                     uint64_t position);

/* Rewrites the steps for a source decoded at 1/2, 1/4 or 1/8 of its size, where the first resize
   still reduces twofold after that. Returns the divisor, or 1. */
int reduce_steps(Steps *steps);

#endif
