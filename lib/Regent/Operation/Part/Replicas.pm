package Regent::Operation::Part::Replicas;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The replicas in a failover or switch: moving them to the winner side by side, or putting them back.

use parent 'Regent::Operation::Part';

use Regent::Operation::Part::Follower qw(follow level);
use Regent::Operation::Part::Replica;
use Regent::Util::Async qw(background failure_of now settle_all within);
use Regent::Util::Error qw(error_kind error_text fail);

# `before_move` is awaited for each id. `is_undoing` ends the moves.
use Class::Tiny qw(before_move is_undoing), { moves => sub { {} } };

sub get ($self, $id) {
    return $self->{replicas}{$id} //=
        Regent::Operation::Part::Replica->new(gate => $self->gate, id => $id, saved => $self->record->{channels}{$id});
}

sub others ($self) {
    my $record = $self->record;
    return grep { $_ ne $record->{winner} && !$record->{absent}{$_} } $record->{replicas}->@*;
}

sub obstacle_of ($self, $id) { return ($self->get($id)->row // {})->{obstacle} }

# Starts moving a replica, once.
sub move ($self, $id) {
    my $seconds = $self->server($id)->config->{repoint_timeout};
    return $self->moves->{$id} //= background(within($seconds + 5, $self->_follow($id, $seconds), 'it did not answer'));
}

async sub _follow ($self, $id, $seconds) {
    my $operation = $self->operation;
    my $deadline  = now + $seconds;
    my $check     = sub {
        fail(cancelled => 'the operation is being undone') if $self->is_undoing;
        fail(deferred  => "it needs more than $seconds s to catch up; a running monitor attaches it later")
            if now > $deadline;
    };
    my $obstacle = $self->obstacle_of($id) && await $self->server($id)->obstacle;
    fail(deferred => "$obstacle; a running monitor attaches it afterwards") if $obstacle;
    await $self->before_move->($id)                                         if $self->before_move;
    my $replica = $self->get($id);
    return await level($replica, $operation->rescue, check => $check, patience => $seconds)
        if $self->record->{skip_repoint};

    # After a switch, the old primary still has whatever a replica lacks.
    my $is_down = $self->record->{winner_lost} && $operation->kind eq 'failover';
    return await $self->allow_for_lost_winner(
        follow($replica, $operation->rescue, check => $check, patience => $seconds, winner_is_down => $is_down));
}

# A replica that cannot connect because the winner has died follows it none the less.
async sub allow_for_lost_winner ($self, $move) {
    my $error = (await failure_of($move)) // return;
    return if error_kind($error) eq 'connection' && await $self->operation->promotion->is_winner_lost;
    die $error;
}

async sub repoint ($self) {
    my $record = $self->record;
    my @ids    = $self->others;
    await $self->operation->save;
    my %error;
    @error{@ids} = await settle_all(map { $self->move($_) } @ids);

    # Without the locks it is this manager that has failed, and not the replica.
    await $self->cluster->lock->confirm_term if grep { $_ } values %error;
    my @moved = $record->{skip_repoint} ? () : grep { !$error{$_} } @ids;
    my %is_attached = map { $_ => 1 } ($record->{attached} // [])->@*, @moved;
    $record->{attached} = [grep { $is_attached{$_} } map { $_->id } $self->cluster->servers];
    $self->_leave_behind($_, $error{$_}) for grep { $error{$_} } @ids;
    $self->note("$_ is left behind: $record->{absent}{$_}") for sort keys(($record->{absent} // {})->%*);
    $self->operation->promotion->adopt_winner;
    return 'no replica was attached' if !$record->{attached}->@*;
    return join(', ', $record->{attached}->@*) . " now follow $record->{winner}";
}

sub _leave_behind ($self, $id, $error) {
    my $text       = $self->record->{left}{$id} = error_text($error);
    my $is_delayed = $self->record->{channels}{$id}{delay} && error_kind($error) eq 'deferred';
    return $is_delayed
        ? $self->log->info("$id: $text")
        : $self->note("$id is left behind: $text. See 'regent rejoin $id'");
}

# %undo: those of Regent::Operation::Part::Replica::put_back, and `after`, a Future to wait for first.
async sub put_back ($self, %undo) {
    $self->is_undoing(1);
    my @ids = $self->record->{replicas}->@*;
    $self->get($_)->abandoned(1) for @ids;
    my $put_back = async sub {
        my ($id) = @_;
        await failure_of($self->moves->{$id}) if $self->moves->{$id};
        await $undo{after}                    if $undo{after};
        return await $self->get($id)->put_back(%undo);
    };
    my %error;
    @error{@ids} = await settle_all(map { $put_back->($_) } @ids);
    $self->_leave_unsettled($_, $error{$_}) for grep { $error{$_} } @ids;
    return;
}

# A monitor tries again for one that was out of reach.
sub _leave_unsettled ($self, $id, $error) {
    my $record = $self->record;
    my %before = ($record->{channels}{$id}->%*, was_source => $record->{semisyncs}{$id}{enabled});
    $self->cluster->memory->mark(unsettled => $id, \%before) if error_kind($error) =~ /\A(?:unreachable|timeout)\z/;
    return $self->note("$id could not be put back as it was: " . error_text($error));
}

1;
