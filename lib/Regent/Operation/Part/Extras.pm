package Regent::Operation::Part::Extras;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What becomes of the transactions that only a returned server has: they are kept and listed, and then either a
# rewind may go ahead, or the rejoin is refused with the command that comes next.

use parent 'Regent::Operation::Part';

use List::Util               qw(first head);
use Path::Tiny               ();
use Regent::Decide::Rewind   qw(name_of tally_of);
use Regent::Decide::Topology qw(is_receiving known);
use Regent::Decide::Verdict 'size_of_loss';
use Regent::Position::File qw(position_text reaches);
use Regent::Util::Async 'poll';
use Regent::Util::Error qw(error_kind error_text fail);
use Regent::Util::Log;
use Regent::Util::Printable qw(counted printable_lines);

use constant { SHOWN => 20, APPLY_SECONDS => 10 };

my %STILL_APPLYING = (
    may_pass => 1,
    obstacle => 'it is still applying what it has received',
    remedy   => 'Let it finish; if it never catches up, stop its receiver first'
);

sub row    ($self) { return $self->operation->row }
sub rewind ($self) { return $self->operation->rewind }

sub refuse ($self, $judgement, $more = '', $next = undef) {
    $next //= $self->_reseed;
    $self->operation->refuse_for_good($next);
    return fail(refused => "${\ $self->row->{id}} stays fenced: $judgement->{refusal}.$more $next");
}

sub _reseed ($self) { return "'regent rejoin ${\ $self->row->{id}} --reseed' rebuilds it" }

# Before a replica is closed for a rewind.
async sub refuse_unless_possible ($self) {
    my ($id, $judgement) = ($self->row->{id}, await $self->operation->judge);
    return $self->operation->refuse_if((await $self->plan($judgement))->{refusals}) if $judgement->{extra};
    return $self->rewind->state
        || fail(
        refused => "no GTID shows that $id has anything which the primary lacks. 'regent rejoin $id' attaches it");
}

# For --dry-run, which keeps nothing.
async sub plan ($self, $judgement) {
    my $found   = await $self->_examine(my $copy = Path::Tiny->tempfile('regent-XXXXXX'), $judgement);
    my $refusal = $found->{obstacle} && "$found->{obstacle}. " . ($found->{remedy} // $self->_reseed);
    return { refusals => [{ code => 'cannot_rewind', text => "no rewind: $refusal" }] } if $refusal;
    my @lines = _listing($self->rewind->transactions);
    my $risk  = {
        code   => 'may_be_acknowledged',
        text   => "clients may have been told that these were committed: " . ($found->{doubt} // ''),
        remedy => 'They are kept, so that you can redo them on the primary'
    };
    return {
        refusals => [],
        upto     => position_text($self->row->{binlog}),
        warnings => [$found->{doubt} ? $risk : ()],
        actions  => [
            'keep ' . counted($found->{count}, 'transaction') . ' in ' . $self->cluster->config->state_directory,
            map({ "take back $_" } head SHOWN, @lines),
            @lines > SHOWN ? 'and ' . (@lines - SHOWN) . ' more' : (),
        ],
    };
}

# Resolves to a line for the timeline, if the rewind may go ahead.
async sub keep_and_decide ($self, $judgement) {
    my ($record, $id) = ($self->record, $self->row->{id});
    await $self->_correct_verdict($judgement);
    my $stem  = $self->cluster->config->state_directory . '/' . ($self->_own_promotion // $record)->{id} . '-extra';
    my $found = await $self->_examine("$stem.binlog", $judgement);
    await $self->_record_loss($judgement) if $found->{spoils_verdict};
    my $saved = $found->{count} ? " Its $found->{count} extra transactions are saved in $stem.binlog." : '';
    await $self->_write_listing($stem) if $found->{count} && $self->rewind->tail;

    my $has_leave = $record->{rewind} && ($record->{manual} || !$found->{doubt});
    my $doubt     = $found->{doubt} ? " Clients may have been told of them: $found->{doubt}." : '';
    $self->refuse($judgement, "$saved$doubt", "'regent rejoin $id --rewind' takes them back")
        if !$has_leave && (!$found->{obstacle} || $found->{count} && $found->{may_pass});
    fail(deferred =>
            "$id stays fenced: $judgement->{refusal}.$saved No rewind yet: $found->{obstacle}. $found->{remedy}")
        if $found->{may_pass};
    $self->refuse($judgement, "$saved No rewind: $found->{obstacle}.", $found->{remedy}) if $found->{obstacle};
    fail(refused => "$id has written more since the plan was shown. Run the command again")
        if $record->{upto} && $record->{upto} ne position_text($self->row->{binlog});

    $record->{rewound} =
        { transactions => $found->{count}, kept => "$stem.binlog", listing => "$stem.txt", doubt => $found->{doubt} };
    return "$found->{count} transactions are kept in $stem.binlog" . ($doubt ? '' : '; no client was told of them');
}

sub _own_promotion ($self) {
    my $promotion = $self->operation->promotion;
    return $promotion && $promotion->{primary} eq $self->row->{id} ? $promotion : undef;
}

# Gives { count, obstacle, remedy, may_pass, doubt, spoils_verdict }.
async sub _examine ($self, $path, $judgement) {
    my ($operation, $rewind, $id) = ($self->operation, $self->rewind, $self->row->{id});
    my $count = eval { await $rewind->fetch("$path", $judgement) };
    my $error = $@;
    die $error if !defined $count && error_kind($error) !~ /\A(?:unreachable|timeout|unreadable|corrupt|gap)\z/;
    return { obstacle => error_text($error), $self->_about_ssh($error) } if !defined $count;

    my ($obstacle, $remedy) = await $rewind->obstacle($judgement);
    my $doubt = $count && $rewind->tail && await $rewind->doubt($self->_own_promotion, $operation->mark // {});
    my %found = (count => $count, $doubt ? (doubt => $doubt->{text}, $doubt->%{'spoils_verdict'}) : ());
    return { %found, obstacle => $obstacle, remedy => $remedy } if $obstacle;
    return { %found, await($self->_is_applying) ? %STILL_APPLYING : $self->_about_readers };
}

# What a channel has received and not applied would be neither kept nor taken back. A busy replica is nearly always a
# little behind, so it gets time for what it had received. From any source but the primary, that could be more extras.
async sub _is_applying ($self) {
    my $channel = $self->row->{channel} // return 0;
    return 0 if $channel->{applier} ne 'running'               || reaches($channel->@{qw(executed received)});
    return 1 if $channel->{source} ne $self->record->{primary} || $channel->{delay} >= APPLY_SECONDS;
    my $has_applied_it = async sub {
        $self->operation->check_cancelled;
        my $current = await $self->operation->returned->channel($channel->{name});
        return reaches($current->{executed}, $channel->{received});
    };
    return !await poll(APPLY_SECONDS, $has_applied_it);
}

# A reset takes the binlog from under whoever still reads it, or will.
sub _about_readers ($self) {
    my ($row, $snapshot) = ($self->row, $self->operation->snapshot);
    my $reader = (first { _needs_binlog_of($row->{id}, $_, $snapshot->{memory}) } $snapshot->{servers}->@*) // return;
    return (
        may_pass => 1,
        obstacle => "$reader->{id} still depends on its binlog",
        remedy   => "Run 'regent rejoin $reader->{id}' first, or take that server out of the config"
    );
}

sub _needs_binlog_of ($id, $row, $memory) {
    my $channel = known($row)->{channel} // return 0;
    return $channel->{source} eq $id && (is_receiving($row) || $memory->{behind}{ $row->{id} } && !$channel->{by_gtid});
}

# A host may start its database before its sshd.
sub _about_ssh ($self, $error) {
    return if error_kind($error) !~ /\A(?:unreachable|timeout)\z/;
    return (may_pass => 1, remedy => "Mend SSH to its host, and run 'regent rejoin ${\ $self->row->{id}} --rewind'")
        if $self->cluster->server($self->row->{id})->config->{ssh};
    return (remedy => 'Set up SSH to its host, or restore it from a backup');
}

async sub _correct_verdict ($self, $judgement) {
    my ($promotion, $row, $mark) = ($self->_own_promotion, $self->row, $self->operation->mark);
    return if !$promotion || !$promotion->{end} || !$promotion->{verdict} || $self->rewind->state;
    my $could_acknowledge = !$promotion->{semisync}{proves_nothing_lost}
        || $mark->{found_writable} && $row->{started_at} != $promotion->{last_seen}{started_at};
    return $could_acknowledge && await $self->_record_loss($judgement);
}

async sub _record_loss ($self, $judgement) {
    my ($promotion, $row) = ($self->_own_promotion, $self->row);
    my $was_acknowledged = $promotion->{verdict}{name} eq 'lost' && !$self->cluster->memory->data->{loss};
    $promotion->{verdict} = {
        name   => 'lost',
        reason => "$row->{id} came back with $judgement->{extra}",
        size   => scalar size_of_loss($promotion, $row)
    };
    $self->cluster->learning->note_verdict($promotion) if !$was_acknowledged;
    return await $self->cluster->store->put("history-$promotion->{id}", $promotion);
}

sub _write_listing ($self, $stem) {
    my @lines = (
        "Transactions that only ${\ $self->row->{id}} had. For their rows: mysqlbinlog -v $stem.binlog",
        _listing($self->rewind->transactions)
    );
    return $self->cluster->store->put_file("$stem.txt", join '', printable_lines(@lines));
}

sub _listing (@transactions) {
    return map { join '  ', name_of($_), Regent::Util::Log::timestamp($_->{time}), _changes_text($_) } @transactions;
}

sub _changes_text ($transaction) {
    return $transaction->{obstacle} if $transaction->{obstacle};
    my $tally = tally_of($transaction);
    my @parts;
    for my $table (sort keys %$tally) {
        push @parts, "$table: " . join ', ', map { "$tally->{$table}{$_} $_" } sort keys $tally->{$table}->%*;
    }
    return join('; ', @parts) || 'no rows';
}

1;
