package Regent::Operation::Repair;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Makes the primary account for the replicas' errant transactions, by logging empty ones in their place. No
# data changes. The record may start with `errant`, the plan that the operator agreed to.

use parent 'Regent::Operation';

use List::Util 'sum0';
use Regent::Decide::Topology qw(errant_transactions find_primary is_up no_primary_text row_of);
use Regent::Position 'gtids';
use Regent::Util::Async qw(failure_of poll);
use Regent::Util::Error qw(error_text fail);
use Regent::Util::Json 'to_json';

use constant MOST_TRANSACTIONS => 100_000;

sub kind          ($self) { return 'repair' }
sub steps         ($self) { return qw(lock cover unstick) }
sub moves_primary ($self) { return 0 }

async sub plan ($self) {
    my $snapshot = $self->{snapshot} = await $self->cluster->snapshot(patience => 3);
    my ($primary, $why) = find_primary($snapshot);
    fail(refused => no_primary_text($why)) if !$primary;
    fail(refused => "the primary $primary->{id} takes no writes. 'regent status' says what to run")
        if !is_up($primary) || $primary->{read_only};
    my %errant = map { $_->{id} => errant_transactions($snapshot, $_, $primary) }
        grep { $_->{channel} && $_ != $primary } $snapshot->{servers}->@*;
    delete @errant{ grep { $errant{$_}->is_empty } keys %errant };

    my $count = sum0 map { $_->count } values %errant;
    my @refusal =
         !$count ? (nothing => 'no replica has errant transactions')
        : $count > MOST_TRANSACTIONS
        ? (too_many => "$count errant transactions are more than 100000. Use 'regent rejoin --reseed'")
        : ();
    return {
        primary  => $primary->{id},
        errant   => { map { $_ => $errant{$_}->text } keys %errant },
        refusals => [@refusal ? { code => $refusal[0], text => $refusal[1] } : ()],
        actions  =>
            [map { "log empty transactions on $primary->{id} for ${\ $errant{$_}->text } of $_" } sort keys %errant],
        warnings => [map { _rows_stay($_) } sort keys %errant],
    };
}

sub _rows_stay ($id) {
    return {
        code   => 'rows_differ',
        server => $id,
        text   => "any rows that they changed stay different on $id, and would be promoted with it",
        remedy => "'regent rejoin $id --reseed' mends that; so does --rewind, instead of this repair."
    };
}

async sub step_lock ($self) {
    my ($record, $plan) = ($self->record, await $self->plan);
    $self->refuse_if($plan->{refusals});
    fail(refused => 'the errant transactions have changed since the plan was shown. Run the command again')
        if to_json($record->{errant} //= $plan->{errant}) ne to_json($plan->{errant});
    @$record{qw(primary warnings)} = @$plan{qw(primary warnings)};
    await $self->take_locks($self->{snapshot}, $plan->{primary}, keys $plan->{errant}->%*);
    $record->{stuck} = [
        grep { row_of($self->{snapshot}, $_)->{strict_gtids} }
        sort keys $plan->{errant}->%*
    ];
    await $self->save;
    return;
}

async sub step_cover ($self) {
    my $record  = $self->record;
    my $primary = row_of($self->{snapshot}, $record->{primary});
    my $errant  = gtids($primary, values $record->{errant}->%*);

    # Before the cover arrives, which in strict mode would stop these appliers.
    for my $id ($record->{stuck}->@*) { await $self->server($id)->set_number(gtid_strict_mode => 0) }
    await $self->server($primary->{id})->cover_gtids($errant, gtids($primary, $primary->{gtids}));
    my $now = await $self->server($primary->{id})->progress;
    fail(failed => "$primary->{id} still lacks some of " . $errant->text)
        if !gtids($primary, $now->{gtids})->contains($errant);
    return "$primary->{id} now accounts for " . $errant->text;
}

# A MariaDB replica in strict mode stops at a sequence number that its errant transaction took.
async sub step_unstick ($self) {
    my $record = $self->record;
    my $goal   = (await $self->server($record->{primary})->progress)->{gtids};
    for my $id ($record->{stuck}->@*) {
        my ($server, $row) = ($self->server($id), row_of($self->{snapshot}, $id));
        my $channel = await $server->channel($row->{channel}{name});
        await $self->gate->start_applier_afresh($id, $channel, { source_has_all => 1 })
            if $channel->{applier} eq 'stopped';
        my $is_past = async sub {
            $self->check_cancelled;
            gtids($row, $goal)->latest->beyond(gtids($row, (await $server->progress)->{gtid_applied}))->is_empty;
        };
        await poll($server->config->{catch_up_timeout}, $is_past)
            or fail(timeout => "$id did not replicate past its errant transactions");
    }
    await $self->undo(undef);
    return $record->{stuck}->@* ? join(', ', $record->{stuck}->@*) . ' replicated past them' : undef;
}

async sub undo ($self, $error) {
    for my $id ($self->record->{stuck}->@*) {
        my $server  = $self->server($id);
        my $problem = await failure_of(
            $self->cluster->lock->log_in($server)->then(sub { $server->set_number(gtid_strict_mode => 1) }));
        $self->note("$id may still have gtid_strict_mode=0: " . error_text($problem)) if $problem;
    }
    return 'undone';
}

1;
