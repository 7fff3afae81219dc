package Regent::Test::Chaos::Round;

use v5.26;
use warnings;
use experimental 'signatures';

# One fault, from a whole cluster to a whole cluster, under clients that write wherever they are let. A fault acts
# through this object, and tells it exactly what Regent cannot answer for.

use List::Util qw(any first shuffle);
use Time::HiRes 'time';
use Regent::Test::Chaos::Invariants qw(breaches_of lost_writes);
use Regent::Test::Chaos::Operator;
use Regent::Test::Util qw(patience wait_until);

# `primary` is the one that the round began with; `replica` and `other` are its replicas, in a random order.
# `keeps_primary` makes any promotion a needless one. `semisync_is_manual` leaves it to the operator to turn it on.
use Class::Tiny qw(stage fault primary replica other writer keeps_primary semisync_is_manual is_whole),
    {
    map({ $_ => sub { [] } } qw(breaches reasons records promotions unprotected stray)),
    map({ $_ => sub { {} } } qw(counts discarded harm)),
    };

sub box ($self) { return $self->stage->box }
sub lab ($self) { return $self->stage->lab }

sub replicas ($self) { return ($self->replica, $self->other) }

sub pick ($self, @choices) { return $choices[rand @choices] }

sub play ($self) {
    my $stage = $self->stage;
    $self->primary($stage->primary);
    @$self{qw(replica other)} = shuffle $self->box->others($self->primary);
    $stage->forget_news;
    $stage->new_records;
    $_->sync for $stage->databases;
    $self->writer($self->box->writers_everywhere(pause => 0.01, retry => 0.05, timeout => 8));

    my $has_played = eval {
        $self->writer->await_acks(5);
        $self->fault->($self);
        1;
    };
    $self->breach('the round is played', $@ =~ s/\n.*//sr) if !$has_played;
    eval { $self->_recover; 1 } or $self->breach('the round is played', $@ =~ s/\n.*//sr);
    return $self;
}

sub breach ($self, $invariant, $text) { return push $self->breaches->@*, [$invariant, $text] }
sub count  ($self, $what, $more = 1)  { return $self->counts->{$what} += $more }

# What a fault has to take back before the cluster can recover.
sub afterwards ($self, $code) { return push $self->{afterwards}->@*, $code }

# Unlike wait_until it does not die, and it reads each record as soon as that is written.
sub within ($self, $seconds, $condition) {
    my $look = sub {
        push $self->records->@*, $self->stage->new_records;
        return $condition->();
    };
    return eval { wait_until 'it is so', $look, $seconds };
}

sub await_writes ($self, $count = 20) { return $self->writer->await_acks($count) }

# The server that has last taken a write, if that is not the one that the round began with.
sub successor ($self) {
    my $ack = first { $_->{server} ne $self->primary } reverse $self->writer->acks;
    return $ack && $self->box->database($ack->{server});
}

sub refusal ($self) { return ($self->stage->news =~ /(no failover of .*)/g)[-1] }

# For a fault that Regent may rightly refuse. Gives the successor, if there is one. A pause only puts the decision off.
sub await_decision ($self, $seconds = patience) {
    my $has_refused = sub () { $self->refusal && $self->refusal !~ /: Regent is paused/ };
    $self->within($seconds, sub { $self->successor || $has_refused->() });
    return $self->successor;
}

sub await_successor ($self, $invariant = 'a primary in the end') {
    return $self->within(patience, sub { $self->successor }) || $self->lacks_primary($invariant);
}

# The crash of a server alone, which a green status promises to survive.
sub crash_primary ($self) {
    $self->primary->crash;
    return $self->stage->is_green ? $self->await_successor('green means ready') : $self->await_decision;
}

# Without an invariant, it was right to leave the cluster so.
sub lacks_primary ($self, $invariant = undef) {
    return if $self->counts->{'no primary'};
    my @blocked = $self->box->regent('status')->stdout =~ /^(?:Blocked|Primary): +(.*)/mg;
    my $reason  = $self->refusal // (join('; ', @blocked) || 'Regent gives no reason');
    push $self->reasons->@*, $reason;
    $self->counts->{ $invariant ? 'no primary' : 'refused' } = 1;
    $self->breach($invariant, $reason) if $invariant;
    return;
}

sub promoted_by_hand ($self, $database) {
    return push $self->promotions->@*, { winner => "$database", started => time };
}

# Opens a window of that kind (see Regent::Test::Chaos::Invariants), which the caller closes by setting `until`.
sub window ($self, $kind, $database, $from = time) {
    push $self->$kind->@*, my $window = { server => "$database", from => $from };
    return $window;
}

# Notes that a person is turning semi-sync off there, or is opening it without.
sub unprotect ($self, $database) {
    return if !$self->stage->strict;
    $self->semisync_is_manual(1);
    return $self->window(unprotected => $database);
}

# The DBA keeps only these servers' data.
sub discard_all_but ($self, @databases) {
    my %is_kept = map { $_ => 1 } map { $_->column('SELECT id FROM app.writes') } @databases;
    $self->discarded->{ $_->{id} } = 1 for grep { !$is_kept{ $_->{id} } } $self->writer->acks;
    return;
}

# `doubtful`: Regent may refuse the server although it has no row of its own. `spoilt`: nobody can mend it, so it is
# rebuilt even if Regent says nothing.
sub mark ($self, $harm, @databases) {
    $self->harm->{$_} = $harm for @databases;
    return;
}

# A server that is open beside the primary since $from must be closed once Regent can reach it.
sub await_demotion ($self, $database, $from) {
    my $window = $self->window(stray => $database, $from);
    $self->within(patience, sub { !$database->is_writable })
        or $self->breach('one writer', "$database stays writable beside the primary");
    return $window->{until} = time;
}

sub verdicts ($self) {
    return map { $_->{verdict} ? $_->{verdict}{name} : () } $self->records->@*;
}

sub promoted ($self) {
    my @moves = grep { $_->{kind}    =~ /failover|switch/ && $_->{winner} } $self->records->@*;
    my @made  = grep { $_->{outcome} !~ /refused|undone/ } @moves;
    return map { $_->{winner} } sort { $a->{started} <=> $b->{started} } @made, $self->promotions->@*;
}

sub _recover ($self) {
    my $stage = $self->stage;
    $_->() for reverse((delete $self->{afterwards} // [])->@*);
    $self->writer->release;
    $stage->heal;
    my $operator = Regent::Test::Chaos::Operator->new(round => $self);
    $self->is_whole($operator->restore_service);
    my $primary = $operator->only_writer;
    $self->writer->await_acks(3, $primary) if $self->is_whole;
    $self->writer->stop(0.1);
    $self->_judge($primary);
    return $stage->primary($primary);
}

sub _judge ($self, $primary) {
    my $stage = $self->stage;
    push $self->records->@*, $stage->new_records;
    my @checksums = $self->is_whole ? $self->_checksums($primary)                   : ();
    my @rows      = $primary        ? $primary->column('SELECT id FROM app.writes') : ();
    my %facts     = (
        strict    => $stage->strict,
        first     => $self->primary->id,
        acks      => [$self->writer->acks],
        earlier   => $stage->rows,
        present   => $primary ? { map { $_ => 1 } @rows } : undef,
        promoted  => [$self->promoted],
        verdicts  => [$self->verdicts],
        checksums => \@checksums,
        map { $_ => $self->$_ } qw(unprotected discarded stray)
    );
    $stage->rows(\@rows);
    $self->breach(@$_) for breaches_of(\%facts);
    $self->breach('slow is not dead',  'a needless failover') if $self->keeps_primary && $self->promoted;
    $self->breach('no internal error', $1) if $stage->news =~ /(unexpected: .*|.* at \S+ line \d+.*)/;

    my @lost = lost_writes(\%facts);
    $self->count(writes        => scalar $facts{acks}->@*);
    $self->count('writes lost' => scalar @lost);
    $self->count($_) for $self->verdicts;
    $self->count(rewound => scalar grep { $_->{rewound} && !$_->{error} } $self->records->@*);
    return;
}

# A commit whose client was stopped may still be on its way, so a difference is looked at again.
sub _checksums ($self, $primary) {
    my @checksums;
    for (1, 2) {
        $self->box->await_replicas($primary, $self->box->others($primary));
        @checksums = map { $_->checksums->{'app.writes'} } $self->stage->databases;
        last if !any { $_ ne $checksums[0] } @checksums;
    }
    return @checksums;
}

1;
