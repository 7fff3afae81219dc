package Regent::Operation::Part::RowCheck;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Proves a rewind: once the server has caught up, the rows that were touched are the same as the primary's.
#
# The primary goes on writing, so it is read before and after the server. A group of rows is right if the server has
# it as the primary did either time. One that the primary keeps changing is being overwritten, whole, by replication.

use parent 'Regent::Operation::Part';

use List::Util qw(any uniq);
use Regent::Decide::Rewind 'table_key';
use Regent::Node::Binlog::Literal 'literal_of';
use Regent::Observe::Tail qw(pacer parsed read_tail);
use Regent::Position::File 'reaches';
use Regent::Util::Async qw(failure_of poll);
use Regent::Util::Error qw(error_kind error_text fail);

use constant { ROWS_AT_ONCE => 200, ATTEMPTS => 5, STEADY_TIMES => 2, LONGEST_LITERAL => 8192 };

sub returned ($self) { return $self->operation->returned }
sub primary  ($self) { return $self->server($self->record->{primary}) }

# Resolves to what is wrong, to '' if nothing is, and to undef if the server is more than $patience behind.
async sub flaw ($self, $state, $patience) {
    my $work  = $self->_differing_tables($state, $patience);
    my $error = await failure_of($work);
    $_->rewinding->hang_up for $self->returned, $self->primary;
    my $tables = $error ? '' : join ', ', await $work;
    return $tables && "after its rewind, rows of $tables differ from the primary's" if !$error;
    return                                                                          if error_kind($error) eq 'deferred';
    die $error if error_kind($error) !~ /\A(?:sql|unreadable|corrupt)\z/;
    return 'its rewind could not be checked: ' . error_text($error);
}

async sub _differing_tables ($self, $state, $patience) {
    await $self->_catch_up($patience);
    my @batches = await $self->_batches($state);
    for my $attempt (1 .. ATTEMPTS) {
        @batches or last;
        my @before = await $self->_read($self->primary, @batches);
        await $self->_catch_up($patience);
        my @own   = await $self->_read($self->returned, @batches);
        my @after = await $self->_read($self->primary,  @batches);
        _compare($batches[$_], $before[$_], $own[$_], $after[$_]) for 0 .. $#batches;
        @batches = grep { $_->{steady}->%* } @batches;
    }
    my @wrong = grep {
        any { $_ >= STEADY_TIMES }
            values $_->{steady}->%*
    } @batches;
    return uniq map { table_key($_->{table}) } @wrong;
}

# `steady` has the groups that have never matched, each with how often the primary's stood still meanwhile.
sub _compare ($batch, $before, $own, $after) {
    my $steady = $batch->{steady} //= { map { $_ => 0 } map { keys %$_ } $before, $own, $after };
    for my $group (keys %$steady) {
        my ($first, $found, $second) = map { $_->{$group} // '' } $before, $own, $after;
        if    ($found eq $first || $found eq $second) { delete $steady->{$group} }
        elsif ($first eq $second)                     { $steady->{$group}++ }
    }
    return;
}

async sub _read ($self, $server, @batches) {
    my @digests;
    for my $batch (@batches) {
        my $reading = $server->rewinding->digests(@$batch{qw(table key columns)}, $batch->{conditions}->@*);
        push @digests, await $self->operation->waiting_for('rows of ' . table_key($batch->{table}), $reading);
    }
    return @digests;
}

async sub _catch_up ($self, $patience) {
    my ($server, $end) = ($self->returned, (await $self->primary->progress)->{binlog});
    my $is_there = async sub {
        $self->operation->check_cancelled;
        my $channel = await $server->channel($self->operation->channel_name);
        fail(sql => "its applier stopped with error $_->{code}: $_->{text}")
            for $channel->{applier} eq 'stopped' && $channel->{applier_error} || ();
        fail(deferred => 'it has stopped replicating') if any { $_ eq 'stopped' } @$channel{qw(receiver applier)};
        return $channel->{executed} && reaches($channel->{executed}, $end);
    };
    return (await poll($patience, $is_there)) || fail(deferred => 'it has not caught up');
}

async sub _batches ($self, $state) {
    my $check = $self->operation->checker;
    my $tail  = await read_tail($state->{kept}, $check);
    my (%changes, @batches);
    push $changes{ table_key($_->{table}) }->@*, $_ for map { $_->{changes}->@* } $tail->{transactions}->@*;
    for my $key (sort keys %changes) {
        my $table = $changes{$key}[0]{table};
        my $shape = await $self->_shape_of($table, $state->{columns}{$key});
        next if !$shape;
        my @conditions = await $self->_conditions($changes{$key}, $shape->{finders}, pacer($check));
        push @batches, { table => $table, %$shape, conditions => [splice @conditions, 0, ROWS_AT_ONCE] }
            while @conditions;
    }
    return @batches;
}

# The table as it is now, which the primary may have altered or dropped. $names are its columns at the rewind.
# `finders` has the columns by which a row is found, under their numbers in the row images.
async sub _shape_of ($self, $table, $names) {
    my $now     = (await $self->returned->rewinding->describe($table)) // return;
    my @stored  = grep { $_->{extra} !~ /VIRTUAL/ } $now->{columns}->@*;
    my @key     = $now->{key}->@* ? $now->{columns}->@[$now->{key}->@*] : @stored;
    my %number  = map { $names->[$_] => $_ } 0 .. $#$names;
    my %finders = map { $number{ $_->{name} } => $_ } grep { defined $number{ $_->{name} } } @key;
    return { finders => \%finders, key => [map { $_->{name} } @key], columns => [map { $_->{name} } @stored] };
}

async sub _conditions ($self, $changes, $finders, $pace) {
    my %conditions;
    for my $change (@$changes) {
        $conditions{ $self->_condition($change->{table}, $_, $finders) } = 1
            for map { @$_ } parsed($change)->{rows}->@*;
        await $pace->();
    }
    return $conditions{TRUE} ? 'TRUE' : sort keys %conditions;
}

# A column of another type is left out, which finds more rows but never fewer.
sub _condition ($self, $table, $image, $finders) {
    my ($sql, @terms) = $self->returned->rewinding;
    for my $number (sort { $a <=> $b } keys %$finders) {
        my ($column, $bytes) = ($finders->{$number}, $image->{values}[$number]);
        my $is_unsigned = $column->{type} =~ /unsigned/;
        my $literal     = defined $bytes ? literal_of($table->{columns}[$number], $bytes, $is_unsigned) // next : undef;
        next if length($literal // '') > LONGEST_LITERAL;
        push @terms, $sql->equals($column, $literal);
    }
    return @terms ? join ' AND ', @terms : 'TRUE';
}

1;
