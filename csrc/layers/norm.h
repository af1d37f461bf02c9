// GroupNorm with SiLU, forward and backward. Each is a pass that sums, a little work for each
// channel, and a pass that writes.
#pragma once

#include "slabs.h"

namespace dualkern::layers {
namespace {

template <class T, bool Planar>
class Normalizer {
  using Run = layers::Run<Planar>;

 public:
  explicit Normalizer(const Norm& norm)
      : norm_(norm),
        slabs_{norm},
        channels_(slabs_.channels),
        width_(channels_ / norm.groups),
        sums_(reinterpret_cast<double*>(scratch(4 * norm.batch * slabs_.count * channels_))) {}

  void forward(int threads) const {
    const bool silu = norm_.silu;
    T* out = norm_.out.as<T>();
#pragma omp parallel num_threads(worthwhile(threads))
    {
      sum_runs([&](int64_t, const Run& run, double* sums) { add_moments(run, sums); });
      each_group([&](int64_t sample, int64_t first) { fill_table(sample, first); });
      if (out) {
        each_run([&](int64_t sample, const Run& run) {
          const Affine affine = affine_of(sample, run);
          const T* x = input(run);
          run.each([=](int64_t from, int64_t to, int64_t some) {
            const Vec z =
                (load_some(x + from, some) - affine.center) * affine.slope + affine.offset;
            store_some(out + to, silu ? z * sigmoid(z) : z, some);
          });
        });
      }
    }
  }

  void backward(const NormGradient& call, int threads) const {
    const bool silu = norm_.silu;
    const T* upstream = call.upstream.as<T>();
    T* grad = call.grad.as<T>();
    // Calls visit(x − center, the gradient before SiLU, offset, lanes in use).
    const auto each_value = [&](int64_t sample, const Run& run, auto&& visit) {
      const Affine affine = affine_of(sample, run);
      const T* x = input(run);
      run.each([&, x, affine, upstream, silu](int64_t from, int64_t to, int64_t some) {
        const Vec centered = load_some(x + from, some) - affine.center;
        const Vec z = centered * affine.slope + affine.offset;
        Vec pull = load_some(upstream + to, some);
        if (silu) {
          const Vec gate = sigmoid(z);
          pull *= gate + gate * z * (1.0f - gate);
        }
        visit(centered, pull, to, some);
      });
    };
    std::vector<float> corrections(2 * norm_.batch * channels_);

#pragma omp parallel num_threads(worthwhile(threads))
    {
      sum_runs([&](int64_t sample, const Run& run, double* sums) {
        Vec plain = {}, weighted = {};
        each_value(sample, run, [&](Vec centered, Vec pull, int64_t, int64_t) {
          plain += pull, weighted += pull * centered;
        });
        run.add(sums, plain), run.add(sums + channels_, weighted);
      });
      each_group([&](int64_t sample, int64_t first) {
        reduce_gradient(sample, first, call.sums.as(), &corrections[2 * sample * channels_]);
      });
      each_run([&](int64_t sample, const Run& run) {
        const Vec slope = run.coefficient(row(sample, kSlope));
        const Vec flat = run.coefficient(&corrections[2 * sample * channels_]);
        const Vec tilt = run.coefficient(&corrections[(2 * sample + 1) * channels_]);
        each_value(sample, run, [=](Vec centered, Vec pull, int64_t to, int64_t some) {
          store_some(grad + to, pull * slope - (centered * tilt + flat), some);
        });
      });
    }
  }

 private:
  struct Affine {
    Vec center, slope, offset;
  };

  int worthwhile(int threads) const {
    return norm_.batch * norm_.pixels * channels_ < 1 << 14 ? 1 : threads;
  }
  const T* input(const Run& run) const { return norm_.parts[run.part].data.template as<T>(); }
  float* row(int64_t sample, Coefficient which) const {
    return norm_.table.as() + (sample * kCoefficients + which) * channels_;
  }
  double* sums_of(int64_t sample, int64_t slab = 0) const {
    return sums_ + 2 * (sample * slabs_.count + slab) * channels_;
  }
  static double value_of(const PerChannel& values, int64_t sample, int64_t c, double absent) {
    return values.data.value ? values.data.as()[sample * values.stride + c] : absent;
  }

  DK_INLINE Affine affine_of(int64_t sample, const Run& run) const {
    return {run.coefficient(row(sample, kCenter)), run.coefficient(row(sample, kSlope)),
            run.coefficient(row(sample, kOffset))};
  }

  template <class Visit>
  void each_run(Visit&& visit) const {
#pragma omp for collapse(2) schedule(static) nowait
    for (int64_t sample = 0; sample < norm_.batch; ++sample)
      for (int64_t slab = 0; slab < slabs_.count; ++slab)
        slabs_.each_run(sample, slab, [&](const Run& run) { visit(sample, run); });
  }

  // Each slab has two sums for each channel.
  template <class Visit>
  void sum_runs(Visit&& visit) const {
#pragma omp for collapse(2) schedule(static)
    for (int64_t sample = 0; sample < norm_.batch; ++sample) {
      for (int64_t slab = 0; slab < slabs_.count; ++slab) {
        double* sums = sums_of(sample, slab);
        memset(sums, 0, 2 * channels_ * sizeof(double));
        slabs_.each_run(sample, slab, [&](const Run& run) { visit(sample, run, sums); });
      }
    }
  }

  // Visits a group once its channels' sums are gathered in the first slab's.
  template <class Visit>
  void each_group(Visit&& visit) const {
#pragma omp for collapse(2) schedule(static)
    for (int64_t sample = 0; sample < norm_.batch; ++sample) {
      for (int64_t first = 0; first < channels_; first += width_) {
        double* totals = sums_of(sample);
        for (int64_t slab = 1; slab < slabs_.count; ++slab) {
          const double* more = sums_of(sample, slab);
          for (int64_t c = first; c < first + width_; ++c)
            totals[c] += more[c], totals[channels_ + c] += more[channels_ + c];
        }
        visit(sample, first);
      }
    }
  }

  // A run is summed about its first value, where float32 cancels nothing, and moved in float64.
  DK_INLINE void add_moments(const Run& run, double* sums) const {
    const T* x = input(run);
    const Vec pivot =
        Planar ? splat(load_some(x + run.from, 1)[0]) : load_some(x + run.from, run.channels);
    Vec plain = {}, squares = {};
    run.each([&](int64_t from, int64_t, int64_t some) {
      Vec gap = load_some(x + from, some) - pivot;
      if (Planar && some < kLanes) gap = first_lanes(some) ? gap : Vec{};
      plain += gap, squares += gap * gap;
    });
    double* __restrict total = sums + run.channel, * __restrict square = total + channels_;
    const auto add = [&](int lane, double sum, double sum_of_squares) {
      const double about = pivot[lane], moved = sum + double(run.length) * about;
      total[lane] += moved;
      square[lane] += sum_of_squares + about * (sum + moved);
    };
    if constexpr (Planar) {
      add(0, sum_lanes(plain), sum_lanes(squares));
    } else if (run.channels == kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) add(lane, plain[lane], squares[lane]);
    } else {
      for (int lane = 0; lane < run.channels; ++lane) add(lane, plain[lane], squares[lane]);
    }
  }

  void fill_table(int64_t sample, int64_t first) const {
    const double *totals = sums_of(sample), share = 1.0 / norm_.pixels;
    double mean = 0, variance = 0;
    for (int64_t c = first; c < first + width_; ++c)
      mean += totals[c] * share + value_of(norm_.add, sample, c, 0);
    mean /= width_;
    for (int64_t c = first; c < first + width_; ++c) {
      const double own = totals[c] * share, gap = own + value_of(norm_.add, sample, c, 0) - mean;
      variance += totals[channels_ + c] * share - own * own + gap * gap;
    }
    const double rstd = 1 / sqrt((variance < 0 ? 0 : variance) / width_ + norm_.eps);
    for (int64_t c = first; c < first + width_; ++c) {
      const float center = totals[c] * share;
      const double level = (center + value_of(norm_.add, sample, c, 0) - mean) * rstd;
      const double gain = value_of(norm_.gain, sample, c, 1);
      row(sample, kCenter)[c] = center;
      row(sample, kSlope)[c] = rstd * gain;
      row(sample, kOffset)[c] = level * gain + value_of(norm_.bias, sample, c, 0);
      row(sample, kRstd)[c] = rstd;
      row(sample, kLevel)[c] = level;
    }
  }

  // The input's gradient is pull·slope − (x − center)·tilt − flat.
  void reduce_gradient(int64_t sample, int64_t first, float* out, float* corrections) const {
    const double *pulls = sums_of(sample), rstd = row(sample, kRstd)[first];
    const float *level = row(sample, kLevel), *slope = row(sample, kSlope);
    const int64_t plane = norm_.batch * channels_;
    out += sample * channels_;
    double mean = 0, moment = 0;
    for (int64_t c = first; c < first + width_; ++c) {
      const double by_gain = pulls[channels_ + c] * rstd + pulls[c] * level[c];
      out[plane + c] = by_gain, out[2 * plane + c] = pulls[c];
      mean += slope[c] * pulls[c], moment += slope[c] * by_gain;
    }
    mean /= width_ * norm_.pixels, moment /= width_ * norm_.pixels;
    for (int64_t c = first; c < first + width_; ++c) {
      const double flat = mean + moment * level[c];
      corrections[c] = flat, corrections[channels_ + c] = moment * rstd;
      out[c] = slope[c] * pulls[c] - norm_.pixels * flat;
    }
  }

  const Norm& norm_;
  const Slabs<Planar> slabs_;
  const int64_t channels_, width_;  // in all, and in a group
  double* const sums_;
};

template <class Visit>
void with_normalizer(const Norm& norm, Visit&& visit) {
  const auto in_layout = [&](auto stored) {
    using T = decltype(stored);
    norm.planar ? visit(Normalizer<T, true>(norm)) : visit(Normalizer<T, false>(norm));
  };
  if (norm.dtype == kBfloat16) return in_layout(Bfloat16{});
  if (norm.dtype == kFloat16) return in_layout(Float16{});
  in_layout(float{});
}

void norm(const Norm& call, int threads) {
  with_normalizer(call, [&](const auto& normalizer) { normalizer.forward(threads); });
}

void norm_gradient(const NormGradient& call, int threads) {
  with_normalizer(call.norm, [&](const auto& normalizer) { normalizer.backward(call, threads); });
}

}  // namespace
}  // namespace dualkern::layers
