/* A stand-in for libnvidia-ml.so.1, so that tests drive the real pynvml with no GPU.
 *
 * Each value is read afresh from a file in $STAND_IN_DIR: "3.temperature" for GPU 3, else
 * "temperature" for all, else the default given here. A file holds a value, or "error CODE".
 * With "holders_in_proc", a process that opens NVML appears in the test node's own /proc.
 * "error" fails every query, "hang" blocks every query while it exists, and "crash" aborts.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, SYSTEM = -1 };
typedef unsigned long long u64;
typedef intptr_t Device; /* the index plus one, since a handle is never null */

static const char *path_of(char *path, int gpu, const char *key) {
    const char *folder = getenv("STAND_IN_DIR");
    if (gpu == SYSTEM) sprintf(path, "%s/%s", folder, key);
    else sprintf(path, "%s/%d.%s", folder, gpu, key);
    return path;
}

/* Most files are absent, and the benchmark counts the search for them as the agent's time. */
static int open_if_there(const char *name) {
    static int folder = -1;
    if (folder < 0) folder = open(getenv("STAND_IN_DIR"), O_RDONLY | O_CLOEXEC);
    return faccessat(folder, name, F_OK, 0) ? -1 : openat(folder, name, O_RDONLY);
}

static int look_up(int gpu, const char *key, char *text) {
    char name[64];
    sprintf(name, "%d.%s", gpu, key);
    int file = gpu == SYSTEM ? -1 : open_if_there(name);
    if (file < 0) file = open_if_there(key);
    if (file < 0) return 0;
    int length = read(file, text, 79);
    text[length > 0 ? length : 0] = 0;
    close(file);
    return 1;
}

static int trouble(int gpu) {
    char text[80];
    while (look_up(gpu, "hang", text)) usleep(20000);
    if (look_up(gpu, "crash", text)) abort();
    return gpu != SYSTEM && look_up(gpu, "error", text) ? atoi(text) : SUCCESS;
}

static int text_of(int gpu, const char *key, const char *otherwise, char *out) {
    char text[80];
    int error = trouble(gpu);
    if (error) return error;
    if (!look_up(gpu, key, text)) strcpy(text, otherwise);
    if (!strncmp(text, "error ", 6)) return atoi(text + 6);
    strcpy(out, text);
    return SUCCESS;
}

static int wide(int gpu, const char *key, const char *otherwise, u64 *out) {
    char text[80];
    int error = text_of(gpu, key, otherwise, text);
    if (!error) *out = strtoull(text, NULL, 0);
    return error;
}

static int number(int gpu, const char *key, const char *otherwise, unsigned *out) {
    u64 value = 0;
    int error = wide(gpu, key, otherwise, &value);
    *out = value;
    return error;
}

#define UNSUPPORTED "error 3"
#define NUMBER(name, key, otherwise) \
    int nvmlDeviceGet##name(Device d, unsigned *out) { return number(d - 1, key, otherwise, out); }

int nvmlInitWithFlags(unsigned flags) {
    char path[1024];
    unsigned unused;
    FILE *holders = fopen(path_of(path, SYSTEM, "holders"), "a");
    fprintf(holders, "%d\n", getpid());
    fclose(holders);
    char text[80], real[32], link[32];
    sprintf(real, "/proc/%d", getpid());
    sprintf(link, "root/proc/%d", getpid());
    if (look_up(SYSTEM, "holders_in_proc", text)) symlink(real, path_of(path, SYSTEM, link));
    return number(SYSTEM, "init", "0", &unused);
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text_of(SYSTEM, "driver", "580.95.05", out); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(SYSTEM, "count", "8", out); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) { *out = index + 1; return trouble(index); }
int nvmlDeviceGetName(Device d, char *out, unsigned size) { return text_of(d - 1, "name", "Stand-in H100", out); }
int nvmlDeviceGetVbiosVersion(Device d, char *out, unsigned size) { return text_of(d - 1, "vbios", "96.00", out); }

static int identifier(Device d, const char *key, char *out) {
    char otherwise[80];
    snprintf(otherwise, 30, "%s-%s-%d", key, strrchr(getenv("STAND_IN_DIR"), '/') + 1, (int)d - 1);
    return text_of(d - 1, key, otherwise, out);
}
int nvmlDeviceGetUUID(Device d, char *out, unsigned size) { return identifier(d, "uuid", out); }
int nvmlDeviceGetSerial(Device d, char *out, unsigned size) { return identifier(d, "serial", out); }

int nvmlDeviceGetPciInfo_v3(Device d, struct { char legacy[16]; unsigned domain, bus, device; } *out) {
    char otherwise[16];
    sprintf(otherwise, "%d", 0x10 * (int)d);
    number(d - 1, "pci_domain", "0", &out->domain);
    number(d - 1, "pci_device", "0", &out->device);
    return number(d - 1, "pci_bus", otherwise, &out->bus);
}

int nvmlDeviceGetUtilizationRates(Device d, unsigned *out) {
    number(d - 1, "memory_util", "55", out + 1);
    return number(d - 1, "util", "97", out);
}

int nvmlDeviceGetMemoryInfo_v2(Device d, struct { unsigned version; u64 total, reserved, free, used; } *out) {
    wide(d - 1, "memory_total", "85899345920", &out->total);
    return wide(d - 1, "memory_used", "64424509440", &out->used);
}

/* TemperatureV is left out, as older drivers leave it out. */
int nvmlDeviceGetTemperature(Device d, unsigned sensor, unsigned *out) { return number(d - 1, "temperature", "62", out); }

int nvmlDeviceGetTemperatureThreshold(Device d, unsigned kind, unsigned *out) {
    char key[16], text[80];
    sprintf(key, "threshold%u", kind);
    return number(d - 1, look_up(d - 1, key, text) ? key : "threshold", (const char *[]){"92", "89", "95", "87"}[kind], out);
}

int nvmlDeviceGetMarginTemperature(Device d, unsigned *out) { return number(d - 1, "margin", UNSUPPORTED, out + 1); }
int nvmlDeviceGetClockInfo(Device d, unsigned kind, unsigned *out) { return number(d - 1, kind == 2 ? "memory_clock" : "clock", "1980", out); }
int nvmlDeviceGetMaxClockInfo(Device d, unsigned kind, unsigned *out) { return number(d - 1, "max_clock", "1980", out); }
int nvmlDeviceGetCurrentClocksEventReasons(Device d, u64 *out) { return wide(d - 1, "reasons", "0", out); }
int nvmlDeviceGetPcieThroughput(Device d, unsigned rx, unsigned *out) { return number(d - 1, rx ? "pcie_rx" : "pcie_tx", rx ? "1200000" : "300000", out); }
int nvmlDeviceGetMigMode(Device d, unsigned *now, unsigned *next) { return number(d - 1, "mig", "0", now); }
NUMBER(PowerUsage, "power", "640000")
NUMBER(EnforcedPowerLimit, "power_limit", "700000")
NUMBER(PowerManagementDefaultLimit, "default_power_limit", "700000")
NUMBER(PersistenceMode, "persistence", "1")
NUMBER(C2cModeInfoV, "c2c", UNSUPPORTED)
NUMBER(RetiredPagesPendingStatus, "retirement_pending", UNSUPPORTED)
NUMBER(CurrPcieLinkGeneration, "pcie_gen", "5")
NUMBER(MaxPcieLinkGeneration, "max_pcie_gen", "5")
NUMBER(CurrPcieLinkWidth, "pcie_width", "16")
NUMBER(MaxPcieLinkWidth, "max_pcie_width", "16")
NUMBER(PcieReplayCounter, "pcie_replays", "0")

int nvmlDeviceGetEccMode(Device d, unsigned *now, unsigned *next) { return number(d - 1, "ecc", "1", now); }
int nvmlDeviceGetRepairStatus(Device d, unsigned *out) { return number(d - 1, "repair_pending", UNSUPPORTED, out + 1); }
int nvmlDeviceGetUnrepairableMemoryFlag_v1(Device d, unsigned *out) { return number(d - 1, "unrepairable", UNSUPPORTED, out + 1); }

int nvmlDeviceGetTotalEccErrors(Device d, unsigned uncorrected, unsigned lifetime, u64 *out) {
    return wide(d - 1, !uncorrected ? "ecc_corrected" : lifetime ? "ecc_uncorrected" : "ecc_volatile", "0", out);
}

int nvmlDeviceGetRemappedRows(Device d, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    number(d - 1, "remap_pending", "0", pending);
    number(d - 1, "remap_failed", "0", failed);
    return number(d - 1, "remapped", "0", corrected);
}

int nvmlDeviceGetSramEccErrorStatus(Device d, struct { unsigned version; u64 counts[11]; unsigned exceeded; } *out) {
    return number(d - 1, "sram_exceeded", "error 4", &out->exceeded);
}

struct Fabric { char uuid[16]; unsigned status, clique; unsigned char state; };

int nvmlDeviceGetGpuFabricInfo(Device d, struct Fabric *out) {
    unsigned state;
    int error = number(d - 1, "fabric_state", "3", &state);
    out->state = state;
    memset(out->uuid, 0x5a, sizeof out->uuid);
    number(d - 1, "fabric_status", "0", &out->status);
    number(d - 1, "fabric_clique", "0", &out->clique);
    return error;
}

/* "error 13" in "fabric_health" is a driver that has only the older call. */
int nvmlDeviceGetGpuFabricInfoV(Device d, struct { unsigned version; struct Fabric fabric; unsigned health; } *out) {
    int error = number(d - 1, "fabric_health", "0", &out->health);
    return error ? error : nvmlDeviceGetGpuFabricInfo(d, &out->fabric);
}

/* "gpm2" is metric 2. A sample remembers its GPU and its turn, so that a wrong pair is refused. */
struct Sample { Device device; u64 turn; };
int nvmlGpmQueryDeviceSupport(Device d, unsigned *out) { return number(d - 1, "gpm", "0", out + 1); }
int nvmlGpmSampleAlloc(struct Sample **out) { *out = calloc(1, sizeof **out); return SUCCESS; }

int nvmlGpmSampleGet(Device d, struct Sample *out) {
    static u64 turns;
    *out = (struct Sample){d, __sync_add_and_fetch(&turns, 1)};
    return trouble(d - 1);
}

int nvmlGpmMetricsGet(struct { unsigned version, count; struct Sample *older, *newer; struct { unsigned id, status; double value; char *names[3]; } metrics[1]; } *request) {
    if (request->version != 1 || request->older->device != request->newer->device || request->older->turn >= request->newer->turn) return INVALID_ARGUMENT;
    for (unsigned i = 0; i < request->count; i++) {
        char key[32], text[80];
        __typeof__(request->metrics[0]) *metric = request->metrics + i;
        sprintf(key, "gpm%u", metric->id);
        metric->status = text_of(request->newer->device - 1, key, UNSUPPORTED, text);
        if (!metric->status) metric->value = atof(text);
    }
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(Device d, unsigned link, unsigned *out) {
    unsigned up;
    int error = number(d - 1, "links_up", "18", &up);
    *out = link < up;
    return error;
}

int nvmlDeviceGetFieldValues(Device d, int count, struct { unsigned id, scope; u64 time, latency; unsigned type, status; u64 value; } *fields) {
    for (int i = 0; i < count; i++) {
        char key[32];
        unsigned id = fields[i].id;
        const char *otherwise = id == 82 ? "70" : id == 91 ? "18" : id == 230 || (id >= 161 && id <= 163) ? "0" : UNSUPPORTED;
        sprintf(key, "field%u", id);
        fields[i].type = 3;
        fields[i].status = wide(d - 1, key, otherwise, &fields[i].value);
    }
    return trouble(d - 1);
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device d, unsigned *count, struct { unsigned pid; u64 memory; } *out) {
    unsigned pid;
    int error = number(d - 1, "pid", "0", &pid);
    *count = pid != 0;
    if (error || !pid) return error;
    if (!out) return INSUFFICIENT_SIZE;
    out->pid = pid;
    out->memory = 60ULL << 30;
    return SUCCESS;
}

int nvmlEventSetCreate(Device **set) { *set = calloc(1, sizeof **set); return SUCCESS; }
int nvmlDeviceRegisterEvents(Device d, u64 kinds, Device *set) { *set = d; return SUCCESS; }

/* "3.xid" is delivered once, as being about the GPU in "3.xid_of". "wait_error" fails every wait. */
int nvmlEventSetWait_v2(Device *set, struct { Device device; u64 kind, code; } *out, unsigned timeout_ms) {
    char text[80], path[1024];
    if (look_up(*set - 1, "wait_error", text)) return atoi(text);
    out->device = look_up(*set - 1, "xid_of", text) ? atoi(text) + 1 : *set;
    if (!look_up(*set - 1, "xid", text)) return TIMEOUT;
    unlink(path_of(path, *set - 1, "xid"));
    out->kind = 8;
    out->code = atoi(text);
    return SUCCESS;
}
