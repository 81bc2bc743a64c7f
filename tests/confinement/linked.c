/* A library whose behaviour depends on how it is linked. */

#include <dlfcn.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

/* Unlike the newest version, this one hands a script with no first line to the shell. */
__asm__(".symver posix_spawn, posix_spawn@GLIBC_2.2.5");

static int pretend_to_remove(const char *path) { return 42; }

static int (*volatile remover)(const char *) = unlink;
static int (*volatile default_remover)(const char *) = unlink;
static void *volatile writer;

int set_up(void) {
    remover = pretend_to_remove;
    writer = fwrite;
    return 0;
}

int remove_as_set_up(void) { return remover("missing"); }
int knows_its_default(void) { return default_remover == unlink; }
int knows_its_writer(void) { return writer == fwrite; }
int remove_folder(void) { return rmdir("missing"); }
int edition(void) { return EDITION; }

int run_script(void) {
    pid_t child;
    char *arguments[] = {"./script", NULL}, *environment[] = {NULL};
    int error = posix_spawn(&child, arguments[0], NULL, NULL, arguments, environment);
    if (!error) waitpid(child, NULL, 0);
    return error;
}

int find_plugin(void) { return dlopen("libplugin.so", RTLD_LAZY) != NULL; }
