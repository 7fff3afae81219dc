package Regent::Test::Model::World;

use v5.26;
use warnings;
use experimental 'signatures';

# A modelled site, with a virtual clock: hosts (see Regent::Test::Model::Host), a network, and the managers' timers.

use Future;
use List::Util 'first';

# `acknowledged` are the writes that clients were told of; `address` is where the hooks have last sent them.
# With `round_trip`, each exchange between a manager and a host takes that long.
use Class::Tiny qw(hosts gtid flavor actor on_call address is_quiet round_trip),
    { now => 1000, violations => sub { [] }, acknowledged => sub { [] }, cuts => sub { {} } };

sub wall_time ($self) { return 1_800_000_000 + $self->{now} }

sub host ($self, $id) {
    return first { $_->{id} eq $id || $_->{ip} eq $id } $self->{hosts}->@*;
}

sub violate ($self, $invariant, $text) { return push $self->violations->@*, "$invariant: $text" }

sub is_linked ($self, $one, $other) {
    my $cuts = $self->cuts;
    return !($cuts->{$one} || $cuts->{$other} || $cuts->{"$one $other"} || $cuts->{"$other $one"});
}

# A timer belongs to the manager that set it: it never fires for a dead one, and late for a suspended one.
sub delay ($self, $seconds) {
    my $timer = Future->new;
    push $self->{timers}->@*, [$self->{now} + $seconds + 1e-6, $timer, $self->{actor}];
    return $timer;
}

sub after ($self, $seconds, $event) {
    local $self->{actor} = undef;
    return $self->delay($seconds)->on_done(sub (@) { $event->() });
}

sub is_suspended ($self, $actor) { return ($actor->{paused_until} // 0) > $self->{now} }

sub run_for ($self, $seconds, $is_over = sub { 0 }) {
    my $deadline = $self->{now} + $seconds;
    while (!$is_over->() && !$self->violations->@*) {
        my @live = grep { !$_->[1]->is_ready && !($_->[2] && $_->[2]{dead}) } $self->{timers}->@*;
        my $next = ($self->{timers} = [sort { $a->[0] <=> $b->[0] } @live])->[0];
        return $self->{now} = $deadline if !$next || $next->[0] > $deadline;
        my ($time, $timer, $actor) = @$next;
        if ($actor && ($actor->{paused_until} // 0) > $time) { $next->[0] = $actor->{paused_until} + 1e-5; next }
        $self->{now} = $time if $time > $self->{now};
        $self->step;
        local $self->{actor} = $actor;
        $timer->done;
    }
    return;
}

# Everything that a manager does to the world passes here, so a fault can strike before any of it.
sub act ($self, $actor, $action) {
    $self->on_call->($actor) if !$actor->{dead};
    return Future->new       if $actor->{dead};
    if ($self->is_suspended($actor)) {

        # It was sent before whatever the manager does when it wakes.
        push $self->{timers}->@*, [$actor->{paused_until}, my $waking = Future->new, $actor];
        return $waking->then(sub (@) { $self->act($actor, $action) });
    }
    $self->step if rand() < 0.15;
    return Future->call($action);
}

# As `act`, with a request that has to travel and an answer that has to come back.
sub exchange ($self, $actor, $action) {
    my $one_way = ($self->{round_trip} // return $self->act($actor, $action)) / 2;
    my $return  = sub ($answer) {
        $self->delay($one_way)->then(sub (@) { $answer });
    };
    return $self->delay($one_way)->then(sub (@) { $self->step; $self->act($actor, $action) })->followed_by($return);
}

sub step ($self) {
    my @running = grep { $_->{state} eq 'up' } $self->{hosts}->@*;
    $_->replicate for grep { $_->{channel} } @running;
    $_->serve for @running;
    return;
}

# Clients reach every server. One that was opened earlier must not acknowledge a write after one that was opened later.
sub acknowledge ($self, $host, $write) {
    push $self->acknowledged->@*, { %$write, server => $host->{id}, is_promised => $host->{semisync} };
    my $writer = $self->{writer};
    $self->violate('one writer', "$host->{id} acknowledged a write after $writer->{id} had taken over")
        if $writer && $writer->{id} ne $host->{id} && $writer->{opened} > $host->{opened} && !$host->{is_unfenced};
    return $self->{writer} = { $host->%{qw(id opened)} } if !$host->{is_unfenced};
    return;
}

1;
