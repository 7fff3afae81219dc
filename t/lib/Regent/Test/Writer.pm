package Regent::Test::Writer;

use v5.26;
use warnings;
use experimental 'signatures';

# Clients that insert numbered rows wherever they are let, and record every acknowledgement.

use DBI;
use List::Util qw(all first max);
use Path::Tiny 'path';
use POSIX '_exit';
use Time::HiRes        qw(sleep time);
use Regent::Test::Util qw(end_process has_ended wait_until);

# Each client has a list of servers, and tries them in turn. %options: user, and the pauses between writes (pause),
# after a failure (retry), and after a failed login (redial, if that differs). With `reconnect` it logs in for each write;
# with `transactions` each write is one of several statements; with `reads`, an address, it also reads there.
sub start ($class, $directory, $clients, %options) {
    state $count = 0;
    my $self = bless { pause => 0.002, retry => 0.002, user => 'app', %options, parent => $$ }, $class;
    $self->{log} = path($directory, 'acks-' . ++$count)->touch;
    for my $servers (@$clients) {
        my $client = ++$count;
        my $pid    = fork // die "fork: $!";
        if (!$pid) {
            eval {
                $self->_write($client, map { ref ? "$_" : $_ } @$servers);
                1;
            } or print {*STDERR} $@;
            _exit(0);
        }
        push $self->{pids}->@*, $pid;
    }
    return $self;
}

# A client that is stuck waiting for an answer is killed: it was acknowledged nothing.
sub stop ($self, $grace = 1) {
    my @pids = (delete $self->{pids} // [])->@*;
    kill TERM => @pids;
    my $deadline = time + $grace;
    sleep 0.01 while time < $deadline && (@pids = grep { !has_ended($_) } @pids);
    end_process($_) for @pids;
    return $self;
}

sub hold    ($self) { return kill STOP => $self->{pids}->@* }
sub release ($self) { return kill CONT => $self->{pids}->@* }

# [{ id, server, sent, acknowledged }], in the order of acknowledgement.
sub acks ($self) {
    my $log = $self->{reader} //= $self->{log}->openr;
    seek $log, 0, 1;
    while (my $line = readline $log) {
        my %ack;
        @ack{qw(id server sent acknowledged)} = split ' ', $line;
        push $self->{acks}->@*, \%ack;
    }
    return ($self->{acks} // [])->@*;
}

sub await_acks ($self, $count, $server = undef) {
    my $since = time;
    return wait_until "$count more writes are acknowledged", sub {
        $count <= grep { $_->{sent} > $since && (!$server || $_->{server} eq $server) } $self->acks;
    };
}

sub missing_on ($self, $database) {
    my @acks    = $self->acks;
    my %present = map { $_ => 1 } $database->column('SELECT id FROM app.writes');
    return grep { !$present{ $_->{id} } } @acks;
}

# The servers that took writes, in order. Two that take turns show up again and again.
sub writers ($self, $since = 0) {
    return turns(grep { $_->{sent} >= $since } $self->acks);
}

sub turns (@acks) {
    my (@writers, $began);
    for my $ack (@acks) {
        next if @writers && ($ack->{server} eq $writers[-1] || $ack->{sent} < $began);
        push @writers, $ack->{server};
        $began = $ack->{acknowledged};
    }
    return @writers;
}

# The longest time without an acknowledgement.
sub longest_gap ($self, $since = 0) {
    my @times = sort { $a <=> $b } grep { $_ >= $since } map { $_->{acknowledged} } $self->acks;
    return max 0, map { $times[$_] - $times[$_ - 1] } 1 .. $#times;
}

sub first_ack_on ($self, $server, $since = 0) {
    return first { $_->{server} eq $server && $_->{acknowledged} >= $since } $self->acks;
}

sub _write ($self, $client, @servers) {
    my ($stopping, $sequence, %connection) = (0, 0);
    local $SIG{TERM} = sub { $stopping = 1 };
    local $SIG{INT}  = 'DEFAULT';
    local $SIG{PIPE} = 'IGNORE';
    my $log     = $self->{log}->opena_raw;
    my $connect = sub ($server) {
        my ($host, $port) = $server =~ /\A(.*):(\d+)\z/;
        my %timeouts = map { ("mysql_${_}_timeout" => $self->{timeout} // 30) } qw(connect read);
        DBI->connect("dbi:mysql:host=$host;port=$port", $self->{user}, 'app', { PrintError => 0, %timeouts });
    };
    $connection{$_} = $connect->($_) for $self->{reconnect} ? () : @servers;
    while (!$stopping && getppid == $self->{parent}) {
        my $server = $self->{address_file} ? path($self->{address_file})->slurp : $servers[0];
        my $dbh    = $connection{$server} //= $connect->($server);
        my ($id, $sent) = ($client * 10_000_000 + ++$sequence, time);
        $self->_read($self->{reconnect} ? $connect->($self->{reads}) : $dbh) if $self->{reads};
        if ($self->_insert($dbh, $id)) {
            syswrite $log, sprintf "%d %s %.6f %.6f\n", $id, $server, $sent, time;
            delete $connection{$server} if $self->{reconnect};
            sleep $self->{pause}        if $self->{pause};
            next;
        }
        delete $connection{$server} if !$dbh || $dbh->err != 1290 || $self->{reconnect};
        push @servers, shift @servers;
        sleep(!$dbh && $self->{redial} || $self->{retry} || 0);
    }
    return;
}

sub _insert ($self, $dbh, $id) {
    my @statements = "INSERT INTO app.writes VALUES ($id, 'written by a test')";
    @statements = (
        'BEGIN', @statements,
        'DO SLEEP(0.005)',
        "UPDATE app.writes SET body = 'and changed' WHERE id = $id", 'COMMIT'
    ) if $self->{transactions};
    return $dbh && (all { $dbh->do($_) } @statements) || $self->_note_failure;
}

sub _read ($self, $dbh) { return $dbh && $dbh->selectall_arrayref('SELECT 1') || $self->_note_failure }

sub _note_failure ($self) {
    path("$self->{log}.failures")->append((DBI->err // 'none') . "\n") if $self->{counts_failures};
    return 0;
}

# With `counts_failures`: the error code of each statement or login that failed.
sub failures ($self) { return path("$self->{log}.failures")->touch->lines({ chomp => 1 }) }

sub DESTROY ($self) { return $$ == $self->{parent} && $self->stop }

1;
