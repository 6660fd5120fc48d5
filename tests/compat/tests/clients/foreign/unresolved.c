/* A library that the loader maps, fails to relocate, and unmaps again. */
extern int undefined_symbol;

int *unresolved_reference = &undefined_symbol;
