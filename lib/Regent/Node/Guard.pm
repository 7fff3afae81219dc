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
#
# It never opens the primary again: that takes a manager that holds the lock. It leaves word that it was the guard
# who closed it.

use File::Spec;
use List::Util  qw(any max);
use POSIX       qw(_exit setsid);
use Time::HiRes qw(CLOCK_MONOTONIC clock_gettime sleep);
use Regent::Node::Address;
use Regent::Node::Client;
use Regent::Node::Process;
use Regent::Node::ReadOnly 'means_read_only';
use Regent::Node::System qw(replace_file slurp);
use Regent::Util::Error 'fail';

sub _now () { return clock_gettime(CLOCK_MONOTONIC) }

# The file at $path holds the running guard's pid and the start of its lease. A guard that finds another pid
# there, or no file, has been replaced or disarmed.
sub start ($class, $path, %args) {
    my $self = bless { %args, path => $path, since => _now() }, $class;
    $self->{process} = Regent::Node::Process::identify(%args);
    unlink "$path.closed";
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
    my $pid = _running_guard($path) // fail(refused => 'the guard is not running');
    replace_file($path, "$pid $args{clock}");
    return { clock => _now() };
}

# Whether a guard has closed the server that runs now, and has finished with it.
sub has_closed ($class, $path) {
    my %process;
    @process{qw(pid started boot_id)} = split ' ', slurp("$path.closed") // return { closed => 0 };
    return { closed => Regent::Node::Process::is_running(\%process) && !_running_guard($path) ? 1 : 0 };
}

sub _running_guard ($path) {
    my $pid = (split ' ', slurp($path) // '')[0] // return;
    waitpid $pid, POSIX::WNOHANG();
    return (slurp("/proc/$pid/cmdline") // '') =~ /\Aregent-guard/ ? $pid : undef;
}

sub stop ($class, $path, %args) {
    unlink "$path.closed" if $args{forget};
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
        last if $dismissed || $self->{is_done};
        sleep $self->{lease} / 20;
    }
    return;
}

sub _look ($self) {
    my ($asked, $lease) = (_now(), $self->{lease});
    return $self->_close if $self->{closed};
    return               if $asked < $self->{since} + $lease / 2;

    # The question gets a quarter of a lease even after a pause of this host, which the manager allows for.
    return $self->{since} = $asked if $self->_is_followed($asked + $lease / 4);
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

    # Someone else has demoted it.
    return $self->{is_done} = 1 if $state && means_read_only($state->[0]{closed}) && !$self->{closed};

    $self->{closed} = 1;
    my $closing = $self->_start_sql($primary, $primary->{close_sql});
    $self->_end_clients;
    my $is_closed = $closing->rows_by(_now() + 0.5);
    Regent::Node::Address::remove($self->{vip}->%*) if $self->{vip};
    $self->{is_done} = !!$is_closed;
    return replace_file("$self->{path}.closed", join ' ', $self->{process}->@{qw(pid started boot_id)});
}

sub _end_clients ($self) {
    my $clients = $self->_run_sql($self->{primary}{clients_sql}) // [];
    return @$clients && $self->_run_sql(join ';', map { 'KILL ' . int $_->{id} } @$clients);
}

sub _run_sql ($self, $sql) { return scalar $self->_start_sql($self->{primary}, $sql)->rows_by(_now() + 0.5) }

sub _start_sql ($self, $server, $sql) { return Regent::Node::Client->new($self->{program}, $server->{client}, $sql) }

1;
