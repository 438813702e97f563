"""A stand-in for Symphony: `grid` schedules, `lib` is its Python API and `bin` its commands."""
