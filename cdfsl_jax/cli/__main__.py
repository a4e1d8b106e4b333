from cdfsl_jax.cli import main

main()
