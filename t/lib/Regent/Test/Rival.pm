package Regent::Test::Rival;

use v5.26;
use warnings;
use experimental 'signatures';

# Another manager of a sandbox's cluster: the same servers and cluster name, with a config and a workdir of its own.

use parent 'Regent::Test::Sandbox';

use Regent::Test::Util 'wait_until';

sub of ($class, $box, %sections) {
    state $count = 0;
    my $home = $box->directory->child('manager' . ++$count);
    $home->mkpath;
    my $self = bless { %$box, home => $home, commands => [], sections => { $box->sections->%*, %sections } }, $class;
    return $self->write_config(manager_workdir => "$home/work");
}

sub config    ($self) { return $self->{home}->child($self->name . '.cnf') }
sub state_dir ($self) { return $self->{home}->child('work', $self->name . '.regent') }

# A standby learns the cluster from the side.
sub standby ($self) {
    my $monitor = $self->start_regent('monitor')->await_output(qr/standing by/);
    wait_until 'the standby knows the primary', sub { $self->memory->{primary} };
    return $monitor;
}

# The servers are the sandbox's to stop.
sub stop ($self) { return delete $self->{commands} }

1;
