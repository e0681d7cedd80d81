/* Prints what one of libc's ways of walking finds below a path, with that path left out. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static size_t skipped;
static int flags;

static int visit(const char *path, const struct stat *status, int kind, struct FTW *at)
{
	int is_here = flags & FTW_CHDIR && kind != FTW_DP &&
		      lstat(path + at->base, &(struct stat){ 0 }) == 0;

	printf("%s kind %d type %o level %d name %s here %d\n", path + skipped, kind,
	       status->st_mode >> 12, at->level, at->level ? path + at->base : "", is_here);
	return flags & FTW_ACTIONRETVAL && !strcmp(path + at->base, "gids") ? FTW_SKIP_SUBTREE : 0;
}

static int visit_plainly(const char *path, const struct stat *status, int kind)
{
	return printf("%s kind %d\n", path + skipped, kind) < 0;
}

static int by_name(const FTSENT **a, const FTSENT **b)
{
	return strcmp((*a)->fts_name, (*b)->fts_name);
}

static void with_fts(char *root)
{
	FTS *walk = fts_open((char *[]){ root, NULL }, flags, by_name);
	int count = 0;

	for (FTSENT *entry; (entry = fts_read(walk));) {
		printf("%s info %d level %d name %s, number %d\n", entry->fts_path + skipped,
		       entry->fts_info, entry->fts_level, entry->fts_level ? entry->fts_name : "", count++);
		assert(entry->fts_pathlen == strlen(entry->fts_path));
		if (!strcmp(entry->fts_name, "gids"))
			fts_set(walk, entry, FTS_SKIP);
		if (!strcmp(entry->fts_name, "gid_attrs") && entry->fts_info == FTS_D)
			printf("second child %s\n", fts_children(walk, 0)->fts_link->fts_name);
	}
	assert(errno == 0 && fts_close(walk) == 0);
}

static void with_stream(const char *root)
{
	DIR *stream = opendir(root);
	struct dirent *entry;

	while (readdir(stream))
		;
	rewinddir(stream);
	for (long at = telldir(stream); readdir(stream); at = telldir(stream)) {
		seekdir(stream, at);
		entry = readdir(stream);
		printf("%s type %d\n", entry->d_name, entry->d_type);
	}
	assert(closedir(stream) == 0);
}

int main(int argc, char **argv)
{
	char *way = argv[1], *root = argv[2];
	struct dirent **entries;
	glob_t found;

	skipped = strlen(root);
	flags = argc > 3 ? atoi(argv[3]) : 0;
	if (!strcmp(way, "nftw"))
		return nftw(root, visit, 8, flags);
	if (!strcmp(way, "ftw"))
		return ftw(root, visit_plainly, 8);
	if (!strcmp(way, "fts"))
		with_fts(root);
	if (!strcmp(way, "readdir"))
		with_stream(root);
	if (!strcmp(way, "scandir"))
		for (int i = 0, count = scandir(root, &entries, NULL, alphasort); i < count; i++)
			printf("%s type %d\n", entries[i]->d_name, entries[i]->d_type);
	if (!strcmp(way, "glob") && !glob(root, GLOB_MARK, NULL, &found))
		for (size_t i = 0; i < found.gl_pathc; i++)
			puts(found.gl_pathv[i]);
	return 0;
}
