// A double of hipRTC, which compiles for the host. DOUBLE_COMPILER is the command.
//
// With DOUBLE_SOURCES set, it keeps every program's source in that folder.

#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HIPRTC_SUCCESS = 0, HIPRTC_ERROR_INVALID_OPTION = 5, HIPRTC_ERROR_COMPILATION = 6 };

typedef struct {
  char* data;
  size_t size;
} Bytes;

typedef struct {
  char* source;
  Bytes log, code;
} Program;

static Bytes read_all(FILE* file) {
  Bytes bytes;
  FILE* sink = open_memstream(&bytes.data, &bytes.size);
  for (int c; file && (c = getc(file)) != EOF;) putc(c, sink);
  fclose(sink);
  return bytes;
}

int hiprtcCreateProgram(Program** program, const char* source, const char* name, int count,
                        const char** headers, const char** names) {
  *program = calloc(1, sizeof(Program));
  (*program)->source = strdup(source);
  return HIPRTC_SUCCESS;
}

int hiprtcCompileProgram(Program* program, int count, const char** options) {
  int targets = 0;
  const char* contraction = "-ffp-contract=fast";
  for (int i = 0; i < count; i++) {
    targets += !strncmp(options[i], "--offload-arch=gfx", 18);
    if (!strncmp(options[i], "-ffp-contract=", 14)) contraction = options[i];
  }
  if (targets != 1) return HIPRTC_ERROR_INVALID_OPTION;

  const char* kept = getenv("DOUBLE_SOURCES");
  char source[4096], object[4100], command[3 * 4096];
  snprintf(source, sizeof source, "%s/onedpy-XXXXXX.hip", kept ?: P_tmpdir);
  FILE* file = fdopen(mkstemps(source, 4), "w");
  fputs(program->source, file), fclose(file);
  snprintf(object, sizeof object, "%s.so", source);
  snprintf(command, sizeof command, "%s %s -x c++ '%s' -x none -lgcc -o '%s' 2>&1",
           getenv("DOUBLE_COMPILER"), contraction, source, object);

  FILE* compiler = popen(command, "r");
  program->log = read_all(compiler);
  const int status = pclose(compiler);
  program->code = read_all(file = fopen(object, "rb"));
  if (file) fclose(file);
  unlink(object);
  if (!kept) unlink(source);
  return status ? HIPRTC_ERROR_COMPILATION : HIPRTC_SUCCESS;
}

int hiprtcGetProgramLogSize(Program* program, size_t* size) {
  return *size = program->log.size, HIPRTC_SUCCESS;
}

int hiprtcGetProgramLog(Program* program, char* log) {
  return memcpy(log, program->log.data, program->log.size), HIPRTC_SUCCESS;
}

int hiprtcGetCodeSize(Program* program, size_t* size) {
  return *size = program->code.size, HIPRTC_SUCCESS;
}

int hiprtcGetCode(Program* program, char* code) {
  return memcpy(code, program->code.data, program->code.size), HIPRTC_SUCCESS;
}

int hiprtcDestroyProgram(Program** program) {
  free((*program)->source), free((*program)->log.data), free((*program)->code.data);
  return free(*program), HIPRTC_SUCCESS;
}
