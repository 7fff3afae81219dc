package Regent::Test::PerlBase;

use v5.26;
use warnings;

# Loaded first, it hides every module that is not in Debian's perl-base.

@INC = grep { m{/perl-base\z} } @INC;    ## no critic (RequireLocalizedPunctuationVars)

1;
