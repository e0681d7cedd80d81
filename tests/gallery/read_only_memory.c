/*
 * A constant is registered with the right to write it.
 *
 * Says: reg_mr failed with EFAULT: cannot register 6 bytes at {text}, not all mapped with the
 * rights asked for
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);
	char *text = "hello";

	show("text", (uintptr_t)text);
	must(ibv_reg_mr(e.pd, text, 6, LOCAL));
}
