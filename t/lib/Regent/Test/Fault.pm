package Regent::Test::Fault;

use v5.26;
use warnings;
use experimental 'signatures';

# Loaded into a Regent process with -MRegent::Test::Fault=KILL,fence: the process sends itself that signal,
# once, after that step of an operation. The full name of a method that gives a Future may stand for the step.

use Module::Load 'load';
use Regent::Operation;
use Symbol 'qualify_to_ref';

sub import ($class, $signal, $moment) {
    my $is_sub = $moment =~ /::/;
    load($moment =~ s/::\w+\z//r) if $is_sub;
    my $glob = qualify_to_ref($is_sub ? $moment : 'Regent::Operation::run_step');
    my ($original, $done) = *$glob{CODE} // die "there is no $moment\n";
    no warnings 'redefine';    ## no critic (ProhibitNoWarnings)
    *$glob = sub ($self, @arguments) {
        my $is_due = $is_sub || $arguments[0] eq $moment;
        return $self->$original(@arguments)->on_done(sub (@) { kill $signal => $$ if $is_due && !$done++ });
    };
    return;
}

1;
