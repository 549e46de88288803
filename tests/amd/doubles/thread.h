// What a kernel that was compiled for the host knows of the thread that is running it.

struct DoubleThread {
  struct {
    unsigned x;
  } thread, block;
  void (*barrier)(void);
  // The value that the thread `lanes` away, by exclusive or, brings to the same call.
  double (*shuffle_xor)(double value, int lanes, int width);
};
