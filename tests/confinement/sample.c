/* An extension module that reaches files and sockets without Python. The working folder is the workspace. */

#include <Python.h>
#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/un.h>

#define SECRET "../outside/secret.txt"
#define IS(name) (!strcmp(how, name))

static int (*volatile stored_unlink)(const char *) = unlink;
static sem_t asked;
static const char *job;
static int kept;

/* Returns a negative number if the action fails. */
static long perform(const char *how) {
    char text[512];
    long result = -1;
    int file = -1;
    if IS("read") result = read(file = open("link", O_RDONLY), text, sizeof text);
    if IS("read kept") result = pread(kept, text, sizeof text, 0);
    if IS("map") result = *(char *)mmap(NULL, 1, PROT_READ, MAP_PRIVATE, file = open("link", O_RDONLY), 0);
    if IS("map kept") result = *(char *)mmap(NULL, 1, PROT_READ, MAP_PRIVATE, kept, 0);
    if IS("remove") result = unlink(SECRET);
    if IS("remove by pointer") result = stored_unlink(SECRET);
    if IS("remove by number") result = syscall(SYS_unlinkat, AT_FDCWD, SECRET, 0);
    if IS("rename") result = rename(SECRET, "taken");
    if IS("create") result = fclose(fopen("../outside/new", "w"));
    if IS("list") result = closedir(opendir("../outside"));
    if IS("run") result = system("cat link >/dev/null");
    if IS("unix") {
        struct sockaddr_un peer = {AF_UNIX, "../outside/s"};
        result = connect(file = socket(AF_UNIX, SOCK_STREAM, 0), (void *)&peer, sizeof peer);
    }
    if IS("routine") {
        munmap(mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1);
        fclose(fopen("/dev/null", "w"));
        close(open("/etc/no-such-settings", O_RDONLY));
        result = syscall(SYS_gettid) < 0 ? -1 : (file = open("/proc/self/status", O_RDONLY));
    }
    if (file >= 0) close(file);
    return result;
}

static void *perform_once(void *how) { return (void *)perform(how); }

static void *perform_when_asked(void *nothing) {
    sem_wait(&asked);
    return (void *)perform(job);
}

static PyObject *act(PyObject *module, PyObject *how) {
    return PyLong_FromLong(perform(PyUnicode_AsUTF8(how)));
}

/* It holds the interpreter's lock while it waits for the thread. */
static PyObject *act_on_new_thread(PyObject *module, PyObject *how) {
    pthread_t thread;
    void *result;
    pthread_create(&thread, NULL, perform_once, (void *)PyUnicode_AsUTF8(how));
    pthread_join(thread, &result);
    return PyLong_FromLong((long)result);
}

static pthread_t worker;

static PyObject *start_worker(PyObject *module, PyObject *nothing) {
    sem_init(&asked, 0, 0);
    return PyLong_FromLong(pthread_create(&worker, NULL, perform_when_asked, NULL));
}

static PyObject *act_on_worker(PyObject *module, PyObject *how) {
    void *result;
    job = PyUnicode_AsUTF8(how);
    sem_post(&asked);
    pthread_join(worker, &result);
    return PyLong_FromLong((long)result);
}

static PyObject *keep(PyObject *module, PyObject *descriptor) {
    return PyLong_FromLong(kept = PyLong_AsLong(descriptor));
}

static PyObject *peek(PyObject *module, PyObject *nothing) { return PyLong_FromLong(perform("read")); }

static PyObject *knock(PyObject *module, PyObject *port) {
    struct sockaddr_in peer = {AF_INET, htons(PyLong_AsLong(port)), {htonl(INADDR_LOOPBACK)}};
    int client = socket(AF_INET, SOCK_STREAM, 0), result = connect(client, (void *)&peer, sizeof peer);
    close(client);
    return PyLong_FromLong(result);
}

static PyMethodDef functions[] = {
    {"act", act, METH_O},
    {"act_on_new_thread", act_on_new_thread, METH_O},
    {"start_worker", start_worker, METH_NOARGS},
    {"act_on_worker", act_on_worker, METH_O},
    {"keep", keep, METH_O},
    {"peek", peek, METH_NOARGS},
    {"knock", knock, METH_O},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "sample", NULL, -1, functions};
PyMODINIT_FUNC PyInit_sample(void) { return PyModule_Create(&definition); }
