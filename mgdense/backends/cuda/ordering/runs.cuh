// Cuts every line into the same runs. A team of LANES threads takes each, in a fixed order.
#pragma once
#include "lines.cuh"

typedef Team<LANES> Lanes;

// An item is a run's place in a matrix that is oriented like the values.
struct Run { i64 item, line, number, start, stop; };

struct Runs {
  i64 count, size;
  const i64* starts;  // if not null, in place of multiples of the size

  // False for a team beyond the last.
  bool find(const Space& space, Run& run) const {
    const i64 lines = line_count(space);
    run.item = Lanes::item();
    if (run.item >= lines * count) return false;
    run.line = AXIS ? run.item / count : run.item % lines;
    run.number = AXIS ? run.item % count : run.item / lines;
    run.start = start(run.number);
    run.stop = run.number + 1 < count ? start(run.number + 1) : line_length(space);
    return true;
  }

  i64 start(i64 number) const { return starts ? starts[number] : number * size; }
};
