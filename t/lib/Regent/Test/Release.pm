package Regent::Test::Release;

use v5.26;
use warnings;
use experimental 'signatures';

# The release that stored format 1, out of git, as a manager of a sandbox: what an upgrade finds.

use Cpanel::JSON::XS 'decode_json';
use List::Util 'all';
use Path::Tiny         ();
use Regent::Test::Util qw(checkout run_or_die wait_until);

# `home` is its manager_workdir inside the sandbox; by default, the one that the checkout's manager has.
use Class::Tiny qw(box etcd), { home => 'work' };

use constant COMMIT => '2b8a1cb';

sub failover_steps () {
    return qw(lock freeze decide fence collect power_off catch_up park confirm promote open repoint events);
}
sub switch_steps () { return qw(lock prepare withdraw block catch_up promote open retire repoint events) }

sub is_available () {
    return eval { run_or_die('git', '-C', checkout(), 'cat-file', '-e', COMMIT); 1 };
}

sub tree () {
    state $tree;
    return $tree if $tree;
    $tree = Path::Tiny->tempdir('regent-release-XXXXXX');
    run_or_die('git', '-C', checkout(), 'archive', "--output=$tree/release.tar", COMMIT);
    run_or_die('tar', '-C', $tree, '-xf', "$tree/release.tar");
    return $tree;
}

sub config     ($self) { return $self->box->config_for($self->home) }
sub state_dir  ($self) { return $self->box->directory->child($self->home, $self->box->name . '.regent') }
sub etcd_flags ($self) { return $self->etcd ? ('--etcd', $self->etcd->urls) : () }

sub start ($self, $verb, @arguments) {
    my %options = ref $arguments[-1] eq 'HASH' ? (pop @arguments)->%* : ();
    return $self->box->command('regent', $verb, '--conf', $self->config, @arguments, { %options, tree => tree() });
}

sub regent ($self, @arguments) { return $self->start(@arguments)->finish }

# Returns once it watches a primary and knows the servers' processes.
sub monitor ($self, %options) {
    my $monitor = $self->start('monitor', $self->etcd_flags, \%options)->await_output(qr/watching/);
    wait_until 'the released monitor knows the processes', sub {
        my $processes = decode_json($self->state_dir->child('state.json')->slurp_raw)->{processes};
        all { ($processes->{$_}{pid} // 0) == $_->pid } $self->box->databases;
    };
    return $monitor;
}

# The primary crashes with one replica behind, and the manager is killed after $step. Only a lost host makes the
# failover park its ackers. Gives the writer, which still runs.
sub die_in_failover ($self, $step, %how) {
    my ($primary, $behind) = $self->box->roles;
    my $monitor = $self->monitor(fault => "KILL,$step");
    my $writer  = $self->box->writer(2, pause => 0.01, retry => 0.02);
    $writer->await_acks(5);
    $behind->sql('STOP SLAVE IO_THREAD');
    $writer->await_acks(5);
    $primary->host->stop_sshd if $how{host_lost};
    $primary->crash;
    _await_death($monitor);
    return $writer;
}

# A switch goes into etcd only if a monitor carries it out.
sub die_in_switch ($self, $step, $winner) {
    my %fault   = (fault => "KILL,$step");
    my $monitor = $self->etcd && $self->monitor(%fault);
    my $writer  = $self->box->writer(2, pause => 0.01, retry => 0.02);
    $writer->await_acks(5);
    my $switch = $self->regent('switch', '--yes', '--to', "$winner", $monitor ? () : \%fault);
    _await_death($monitor || $switch);
    return $writer;
}

sub _await_death ($manager) {
    die "the released manager was not killed:\n", $manager->output if $manager->exit_code != -1;
    return;
}

1;
