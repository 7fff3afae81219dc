package Regent::Test::Model::World;

use v5.26;
use warnings;
use experimental 'signatures';

# A modelled cluster, with a virtual clock: servers, replication, clients and a network. A transaction is a
# string "origin:number"; a binlog is a list of them; a position is how many come before.

use Future;
use List::Util qw(any first);

use Class::Tiny qw(hosts gtid actor on_call),
    { now => 1000, violations => sub { [] }, acknowledged => sub { [] }, cuts => sub { {} } };

sub wall_time ($self) { return 1_800_000_000 + $self->{now} }

sub place ($count)    { return { file => 'bin.000001', pos => 4 + 100 * $count } }
sub count ($position) { return ($position->{pos} - 4) / 100 }

sub host ($self, $id) {
    return first { $_->{id} eq $id || $_->{ip} eq $id } $self->hosts->@*;
}

sub violate ($self, $text) { return push $self->violations->@*, $text }

sub is_linked ($self, $one, $other) {
    my $cuts = $self->cuts;
    return !($cuts->{$one} || $cuts->{$other} || $cuts->{"$one $other"} || $cuts->{"$other $one"});
}

# A timer belongs to the manager that set it: it never fires for a dead one, and late for a paused one.
sub delay ($self, $seconds) {
    my $timer = Future->new;
    push $self->{timers}->@*, [$self->now + $seconds + 1e-6, $timer, $self->actor];
    return $timer;
}

sub after ($self, $seconds, $event) {
    local $self->{actor} = undef;
    return $self->delay($seconds)->on_done($event);
}

sub run_until ($self, $deadline, $is_over = sub { 0 }) {
    while (!$is_over->() && !$self->violations->@*) {
        my $timers = $self->{timers} = [
            sort { $a->[0] <=> $b->[0] }
            grep { !$_->[1]->is_ready && !($_->[2] && $_->[2]{dead}) } $self->{timers}->@*
        ];
        last if !@$timers || $timers->[0][0] > $deadline;
        my ($time, $timer, $actor) = $timers->[0]->@*;
        if ($actor && ($actor->{paused_until} // 0) > $time) { $timers->[0][0] = $actor->{paused_until}; next }
        $self->{now} = $time if $time > $self->{now};
        $self->step;
        local $self->{actor} = $actor;
        $timer->done;
    }
    return;
}

# Everything that a manager does to the world passes here, so a fault can strike before any of it.
sub act ($self, $actor, $action) {
    $self->on_call->($actor)                                              if !$actor->{dead};
    return Future->new                                                    if $actor->{dead};
    return $self->delay(0)->then(sub (@) { $self->act($actor, $action) }) if ($actor->{paused_until} // 0) > $self->now;
    $self->step                                                           if rand() < 0.15;
    return Future->call($action);
}

sub step ($self) {
    my @running = grep { $_->{state} eq 'up' } $self->hosts->@*;
    $self->_replicate($_) for grep { $_->{channel} } @running;
    $self->_serve($_) for @running;
    return;
}

sub is_flowing ($self, $host) {
    my $channel = $host->{channel};
    return 0 if !$channel || !$channel->{receiving} || $channel->{user} ne 'repl' || $host->{state} ne 'up';
    my $source = $self->host($channel->{host}) // return 0;
    return $source->{state} eq 'up' && $self->is_linked($host->{id}, $source->{id}) && $source;
}

sub ackers ($self, $host) {
    return grep { $_->{acknowledges} && ($self->is_flowing($_) || 0) == $host } $self->hosts->@*;
}

sub commit ($self, $host, $transaction) {
    return                                                   if $host->{has}{$transaction} && $self->gtid;
    $self->violate("$host->{id} applied $transaction twice") if $host->{has}{$transaction}++;
    delete $host->{gtids};
    return push $host->{binlog}->@*, $transaction;
}

sub _replicate ($self, $host) {
    my $channel = $host->{channel};
    if (my $source = $self->is_flowing($host)) {
        my $binlog = $source->{binlog};
        if (!defined $channel->{received}) {
            my $start = (first { !$host->{has}{ $binlog->[$_] } } 0 .. $#$binlog) // @$binlog;
            @$channel{qw(first received executed)} = ($start) x 3;
        }
        $channel->{source} = $source;
        push $channel->{relay}->@*, $binlog->[$channel->{received}++]
            while $channel->{received} < @$binlog && rand() < $host->{pace};
    }
    while ($channel->{applying} && ($channel->{executed} // 0) < ($channel->{received} // 0) && rand() < 0.8) {
        my $transaction = $channel->{relay}[$channel->{executed}++ - $channel->{first}];

        # A server skips events that carry its own id.
        $self->commit($host, $transaction) if index($transaction, $host->{uuid}) != 0;
    }
    return;
}

# Clients reach every server. A commit is acknowledged at once, or when enough ackers have received it.
sub _serve ($self, $host) {
    my $waiting = $host->{waiting};
    if (!$host->{read_only} && @$waiting < 2 && !$self->{is_quiet} && rand() < 0.5) {
        $self->commit($host, "$host->{uuid}:" . ++$host->{written});
        push @$waiting, $host->{binlog}->$#*;
    }
    while (@$waiting) {
        my $index = $waiting->[0];
        last if $host->{semisync} && !any { ($_->{channel}{received} // 0) > $index } $self->ackers($host);
        push $self->acknowledged->@*, $host->{binlog}[shift @$waiting];
        $self->violate("$host->{id} acknowledged a write after $self->{writer}{id} had taken over")
            if $self->{writer} && $self->{writer}{opened} > $host->{opened};
        $self->{writer} = { $host->%{qw(id opened)} };
    }
    return;
}

sub stop_server ($self, $host) {
    @$host{qw(state lock waiting)} = ('dead', undef, []);
    $host->{sessions}++;
    return;
}

# Servers boot read-only, with the source side of semi-sync off, and replicating.
sub start_server ($self, $host) {
    $host->{state} = 'up' if $host->{state} eq 'frozen';
    return                if $host->{state} ne 'dead';
    @$host{qw(state read_only semisync)} = ('up', 1, 0);
    $host->{started_at}++;
    $host->{channel}->@{qw(receiving applying)} = (1, 1) if $host->{channel};

    return;
}

1;
