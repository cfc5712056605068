// What NCCL's Inspector plugin needs of the CUDA driver, and of its own Makefile.

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDeviceGetUuid(char uuid[16], int device) {
  for (int index = 0; index < 16; index++) {
    uuid[index] = (char)device;
  }
  return 0;
}

int cuGetErrorString(int error, const char **text) {
  *text = error ? "error" : "no error";
  return 0;
}

const char *get_git_version_info(void) { return "Debian's"; }
