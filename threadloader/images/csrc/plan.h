/* Turns a plan into one image's program, with the very draws that torchvision would make. */
#ifndef THREADLOADER_PLAN_H
#define THREADLOADER_PLAN_H

#include "geometry.h"
#include "twister.h"

typedef struct {
    Twister *twister; /* may be NULL if the plan draws nothing */
    int flavour;
    double (*exp)(void *context, double power); /* torch's own, for when its last bit decides */
    void *context;
} Draws;

typedef struct {
    int width, height; /* of the source when it comes in, and then of the result */
    int count;
    Op ops[MAX_OPS];
} Drawn;

/* DECLINED for a plan that is malformed, or whose program would be too long. */
Status draw_program(Drawn *drawn, Program plan, const Draws *draws);

#endif
