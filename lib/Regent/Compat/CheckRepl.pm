package Regent::Compat::CheckRepl;

use v5.26;
use warnings;
use experimental 'signatures';

# masterha_check_repl.

use parent 'Regent::Compat::Manager';

sub run ($self, @) {
    $self->options->@{qw(check_only check_repl_health)} = (1, 1);
    $self->SUPER::run;
    say "\nMySQL Replication Health is OK.";
    return 0;
}

sub failed ($self, $error) {
    $self->SUPER::failed($error);
    say "\nMySQL Replication Health is NOT OK!";
    return 1;
}

1;
