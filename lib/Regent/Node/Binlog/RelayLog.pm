package Regent::Node::Binlog::RelayLog;

use v5.26;
use warnings;
use experimental 'signatures';

# The source's events in a replica's relay logs, without those that the replica added.

use Regent::Node::Binlog::Event qw(HEADER ROTATE FORMAT has_checksums is_bookkeeping rotate_target);

# $start comes from Regent::Node::Binlog::RelayFiles.
sub new ($class, $files, $start) {
    my $self = bless { files => $files, %$start }, $class;
    $self->{checksums} = $self->{format} && has_checksums($self->{format});
    $self->_enter_file;
    return $self;
}

sub description ($self) { return $self->{format} }

# How far into the source's binlog the events read so far go.
sub position ($self) { return $self->{pos} && { file => $self->{log}, pos => $self->{pos} } }

sub next_event ($self) {
    while (my $event = $self->_next_in_files) {
        my ($type, $file) = ($event->{type}, $self->{file});
        next if $event->{offset} == 4 || $type != FORMAT && $event->{server_id} == $self->{own_id};
        @$event{qw(file log)} = ($file, $self->{log});
        $self->{pos} = $event->{end} if $event->{end} > ($self->{pos} // 0);

        # MariaDB 11.4 writes no positions inside a transaction.
        $self->{pos} += $event->{length} if $self->{pos} && !$event->{end} && !is_bookkeeping($type);

        if    ($type == ROTATE) { $self->_rotate($event) }
        elsif ($type == FORMAT) { $self->_format($event) }
        elsif (!is_bookkeeping($type)) {
            $self->{after_format} = undef;
            $file->damaged($event->{offset}, 'a checksum does not match')
                if $self->{checksums} && !$file->checksum_matches($event);
        }
        return $event if defined $event->{log};
    }
    return;
}

# MySQL stores the source's Previous_gtids event as a Rotate of server id 0 to the position after it. It marks
# transactions that it skipped in the same way, so only the one right after a format description is credited.
sub _rotate ($self, $event) {
    my $target = rotate_target($self->{file}->contents($event));
    my $start  = delete $self->{after_format};
    @$event{qw(start end)} = ($start, $target->{pos}) if $start && !$event->{server_id};
    @$self{qw(log pos)}    = @$target{qw(file pos)};
    $event->{target}       = $target;
    return;
}

sub _format ($self, $event) {
    $self->{format}       = $self->{file}->contents($event);
    $self->{checksums}    = has_checksums($self->{format});
    $self->{after_format} = $event->{end} if $event->{end} == 4 + $event->{length};
    return;
}

sub _next_in_files ($self) {
    while (1) {
        my $file  = $self->{file};
        my $event = $file->event_at($self->{offset});
        $file->damaged($self->{offset}, 'no event starts there') if $event && $event->{length} < HEADER;
        if ($event && $file->is_whole($event)) {
            $self->{offset} += $event->{length};
            return $event;
        }

        # A replica writes whole events, and its receiver is stopped.
        $file->damaged($self->{offset}, 'it is truncated') if $self->{offset} != $file->size;
        last                                               if $self->{index} == $self->{files}->$#*;
        $file->release_window;
        @$self{qw(index offset)} = ($self->{index} + 1, 4);
        $self->_enter_file;
    }
    return;
}

sub _enter_file ($self) {
    my $file = $self->{file} = $self->{files}[$self->{index}];
    $self->{own_id} = ($file->first_event // $file->damaged(0, 'it is truncated'))->{server_id};
    return;
}

1;
