package Regent::Node::Guard;

use v5.26;
use warnings;
use experimental 'signatures';

# The guard: a process left on the primary's host that closes the primary when it may have been replaced.
#
# It holds a lease, which the manager extends, or else the word of at least half of the voters that they still
# follow this primary. A failover first freezes more than half of them, so one lease after that freeze neither
# extension is possible. Every extension counts from a moment before it was asked for, so a message that
# was held up on the way extends nothing.

use File::Spec;
use List::Util  qw(any max);
use POSIX       qw(_exit setsid);
use Time::HiRes qw(CLOCK_MONOTONIC clock_gettime sleep);
use Regent::Node::Address;
use Regent::Node::Client;
use Regent::Node::Process;
use Regent::Node::System qw(replace_file slurp);
use Regent::Util::Error 'fail';

sub _now () { return clock_gettime(CLOCK_MONOTONIC) }

# The file at $path holds the running guard's pid and the start of its lease. A guard that finds another pid
# there, or no file, has been replaced or disarmed.
sub start ($class, $path, %args) {
    my $self = bless { %args, path => $path, since => _now() }, $class;
    $self->{process} = Regent::Node::Process::identify(%args);
    $self->{program} = Regent::Node::Client::find_program($args{directories}->@*);
    for my $server ($self->{primary}, $self->{voters}->@*) {
        my $client = $self->_start_sql($server, 'SELECT 1');
        next if $client->rows_by(_now() + 3) || $server != $self->{primary} && $client->problem !~ /ERROR 1\d{3}/;
        fail(refused => "the guard cannot log in to $server->{client}{host}: " . $client->problem);
    }

    pipe my $wait_for_file, my $file_written or fail(refused => "pipe: $!");
    my $pid = fork // fail(refused => "fork: $!");
    if (!$pid) {
        close $file_written;
        readline $wait_for_file;
        $self->_detach_and_watch;
        _exit(0);
    }
    replace_file($path, "$pid $self->{since}");
    return { clock => _now() };
}

# `clock` is this host's time as the previous reply gave it.
sub renew ($class, $path, %args) {
    my ($pid) = split ' ', slurp($path) // '';
    waitpid $pid, POSIX::WNOHANG() if $pid;
    fail(refused => 'the guard is not running') if !$pid || (slurp("/proc/$pid/cmdline") // '') !~ /\Aregent-guard/;
    replace_file($path, "$pid $args{clock}");
    return { clock => _now() };
}

sub stop ($class, $path) {
    unlink $path or $!{ENOENT} or fail(refused => "cannot remove $path: $!");
    return {};
}

sub _detach_and_watch ($self) {
    setsid();
    local $0 = "regent-guard $self->{path}";
    open STDIN,  '<', File::Spec->devnull or return;
    open STDOUT, '>', File::Spec->devnull or return;
    open STDERR, '>', File::Spec->devnull or return;
    while (Regent::Node::Process::is_running($self->{process})) {
        my ($pid, $renewed) = split ' ', slurp($self->{path}) // '';
        my $dismissed = ($pid // 0) != $$;
        last if $dismissed && !$self->{closed};
        $self->{since} = max $self->{since}, $renewed if !$dismissed;

        # One failed attempt to fork or to run a program must not end the guard.
        eval { $self->_look; 1 } or sleep 0.05;
        last if $dismissed || $self->{obsolete};
        sleep $self->{lease} / 20;
    }
    return;
}

sub _look ($self) {
    my ($asked, $lease) = (_now(), $self->{lease});
    return if !$self->{closed} && $asked < $self->{since} + $lease / 2;

    # The question gets a quarter of a lease even after a pause of this host, which the manager allows for.
    if ($self->_is_followed($asked + $lease / 4)) {
        $self->{since} = $asked;
        return $self->{closed} && $self->_reopen;
    }
    return _now() >= $self->{since} + $lease && $self->_close;
}

sub _is_followed ($self, $deadline) {
    my @asked     = map { $self->_start_sql($_, $_->{status_sql}) } $self->{voters}->@*;
    my $followers = grep {
        any { $self->_follows($_) }
            ($_->rows_by($deadline) // [])->@*
    } @asked;
    return 2 * $followers >= $self->{voters}->@*;
}

# A replica on the feed shows this primary's server id too.
sub _follows ($self, $row) {
    my %column = map { s/Source/Master/r =~ s/Replica_/Slave_/r => $row->{$_} } keys %$row;
    return
           $column{Slave_IO_Running} eq 'Yes'
        && $column{Master_Server_Id} == $self->{server_id}
        && index($column{Master_User}, $self->{feed_user}) != 0;
}

# Read-only waits for running writes, and holds up new ones meanwhile; ending the clients ends the wait.
sub _close ($self) {
    my $primary = $self->{primary};
    my $state   = $self->_run_sql('SELECT @@global.read_only AS closed');
    if ($state && $state->[0]{closed}) {
        $self->{obsolete} = !$self->{closed};    # someone else has demoted it
        return if $self->{obsolete} || $self->{sealed};
    }
    $self->{closed} = 1;
    my $closing = $self->_start_sql($primary, $primary->{close_sql});
    $self->_end_clients;
    my $is_closed = $closing->rows_by(_now() + 0.5);
    Regent::Node::Address::remove($self->{vip}->%*) if $self->{vip};
    $self->{sealed} = !!$is_closed;
    return;
}

sub _end_clients ($self) {
    my $clients = $self->_run_sql($self->{primary}{clients_sql}) // [];
    return @$clients && $self->_run_sql(join ';', map { 'KILL ' . int $_->{id} } @$clients);
}

# On MariaDB, sessions that began while it was closed would stay read-only.
sub _reopen ($self) {
    $self->_run_sql($self->{primary}{open_sql}) or return;
    $self->_end_clients;
    Regent::Node::Address::add($self->{vip}->%*) if $self->{vip};
    @$self{qw(closed sealed)} = (0, 0);
    return;
}

sub _run_sql ($self, $sql) { return scalar $self->_start_sql($self->{primary}, $sql)->rows_by(_now() + 0.5) }

sub _start_sql ($self, $server, $sql) { return Regent::Node::Client->new($self->{program}, $server->{client}, $sql) }

1;
