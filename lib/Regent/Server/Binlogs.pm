package Regent::Server::Binlogs;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What a server's binlog files hold, as far as SQL shows it.

use parent 'Regent::Server::Session';

use List::Util 'any';
use Regent::Position::File qw(file_number next_file);

async sub binlog_sizes ($self) {
    my $files = await $self->rows_that_may_stall('SHOW BINARY LOGS');
    return { map { $_->{Log_name} => 0 + $_->{File_size} } @$files };
}

# Whether a binlog file ends as a clean shutdown or a rotation ends it. Both events have a known length, with or
# without a checksum, and reading from any other place fails.
async sub is_closed_file ($self, $file, $size) {
    for my $length (map { ($_ + 4, $_) } 19, 27 + length next_file($file)) {
        my $events = await $self->rows('SHOW BINLOG EVENTS IN ? FROM ' . int($size - $length) . ' LIMIT 1', $file)
            ->else_done([]);
        return 1 if any { $_->{Event_type} =~ /\A(?:Stop|Rotate)\z/ && $_->{End_log_pos} == $size } @$events;
    }
    return 0;
}

# The places of the first transactions that this server itself wrote after a position; or, with `replicated`, applied.
async sub transactions_after ($self, $position, %options) {
    my $sizes = await $self->binlog_sizes;
    await $self->read_settings if !$self->{settings};
    my @files = sort { file_number($a) <=> file_number($b) }
        grep { file_number($_) >= file_number($position->{file}) } keys %$sizes;
    my @found;
    for my $file (@files) {
        my $from = $file eq $position->{file} ? $position->{pos} : 4;
        while (!@found && $from < $sizes->{$file}) {
            my $events = await $self->rows('SHOW BINLOG EVENTS IN ? FROM ' . int($from) . ' LIMIT 1000', $file);
            push @found, map { "$file:$_->{Pos}" }
                grep {
                ($_->{Server_id} == $self->{settings}{server_id} xor $options{replicated})
                    && $_->{Event_type} =~ /\A(?:Anonymous_)?Gtid(?:_tagged.*)?\z/
                } @$events;
            last if @$events < 1000 || $events->[-1]{Pos} <= $from;
            $from = $events->[-1]{Pos};
        }
    }
    return \@found;
}

1;
