package Regent::Test::Fault;

use v5.26;
use warnings;
use experimental 'signatures';

# Loaded into a Regent process with -MRegent::Test::Fault=KILL,fence: the process sends itself that signal,
# once, after that step of an operation.

use Regent::Operation;

sub import ($class, $signal, $step) {
    my $run_step = \&Regent::Operation::run_step;
    my $done;
    no warnings 'redefine';    ## no critic (ProhibitNoWarnings)
    *Regent::Operation::run_step = sub ($operation, $name) {
        return $operation->$run_step($name)->on_done(sub (@) { kill $signal => $$ if $name eq $step && !$done++ });
    };
    return;
}

1;
