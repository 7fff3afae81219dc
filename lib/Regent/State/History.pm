package Regent::State::History;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A cluster's past operations. A file that cannot be read costs only its own record.

use List::Util 'first';
use POSIX 'strftime';
use Time::Local 'timegm';
use Regent::Util::Error 'error_text';

use Class::Tiny qw(store log);

use constant ID => qr/\d{8}-\d{6}\.\d{3}/a;

sub is_id ($text) { return $text =~ /\A${\ ID}\z/ }

# Resolves to { operations, unreadable => [{ id, text }] }, oldest first, and next_before as `page` gives it.
async sub latest ($self, %range) {
    my $page = await $self->page(%range);
    my @operations;
    my $unreadable = await $self->read_each(delete $page->{ids}, sub ($record) { push @operations, $record });
    return { %$page, operations => \@operations, unreadable => $unreadable };
}

# Resolves to { ids }: the newest `limit` of those that come `before` an id. If there are earlier ones, next_before
# is the id that leads to them.
async sub page ($self, %range) {
    my ($limit, $before) = @range{qw(limit before)};
    my @ids = await $self->ids;
    @ids = grep { $_ lt $before } @ids if defined $before;
    return { ids => \@ids } if !$limit || @ids <= $limit;
    return { ids => [@ids[-$limit .. -1]], next_before => $ids[-$limit] };
}

# One record at a time, so that a long history takes no more memory than a short one. Resolves to the unreadable.
async sub read_each ($self, $ids, $take) {
    my @unreadable;
    for my $id (@$ids) {
        my $record = eval { await $self->store->get("history-$id") };
        push @unreadable, { id => $id, text => error_text($@) } if $@;
        $take->($record)                                        if $record;
    }
    return \@unreadable;
}

# A file that somebody else has named is not Regent's to count or remove.
async sub ids_before_newest ($self, $count) {
    my @ids = grep { is_id($_) } await $self->ids;
    return @ids[0 .. $#ids - $count];
}

sub remove ($self, $id) { return $self->store->remove("history-$id") }

# Resolves to the record, or to undef with a warning in the log.
async sub find ($self, $id) {
    my $record = defined $id ? eval { await $self->store->get("history-$id") } : undef;
    return $record if $record || !defined $id;
    my $why = $@ ? error_text($@) : "the record of operation $id is missing (history-$id.json)";
    $self->log->warning("$why; going on without it") if $self->log->is_news("history $id" => $why);
    return $record;
}

# An id is the time in UTC. After the clock has stepped back, it is a millisecond more than the last one instead.
async sub id_not_before ($self, $id) {
    my $last = first { is_id($_) } reverse await $self->ids;
    return $id if !defined $last || $id gt $last;
    my ($year, $month, $day, $hour, $minute, $second, $milliseconds) = unpack 'A4 A2 A2 x A2 A2 A2 x A3', $last;
    my $time = eval { timegm($second, $minute, $hour, $day, $month - 1, $year) } // return $id;
    $milliseconds++;
    return strftime('%Y%m%d-%H%M%S', gmtime $time + int $milliseconds / 1000) . sprintf '.%03d', $milliseconds % 1000;
}

async sub ids ($self) {
    return map { substr $_, length 'history-' } await $self->store->names('history-');
}

1;
